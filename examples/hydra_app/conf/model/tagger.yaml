_target_: tagger.Tagger
width: 512
lr: 0.001
