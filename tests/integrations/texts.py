"""A tiny tokenizer, and datasets of texts in its words."""

import random

import datasets
import tokenizers
import transformers

WORDS = [f"w{index}" for index in range(30)]
datasets.disable_progress_bars()


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<end>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def texts(*columns, count=32):
    words = random.Random(0)
    rows = [
        {name: " ".join(words.choices(WORDS, k=words.randint(4, 16))) + " " for name in columns}
        for _ in range(count)
    ]
    return datasets.Dataset.from_list(rows)
