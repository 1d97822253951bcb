"""Fine-tune a language model on a GPU that is far too small for it, with no option set.

It takes every remedy at once: the batch is split, the layers are checkpointed, the logits are computed in
chunks, and AdamW's state waits in CPU memory. The model has random weights, so that nothing is downloaded.
Put `AutoModelForCausalLM.from_pretrained(...)` in its place.
"""

import argparse
import copy
import sys

import torch
import transformers

import oomguard

CONFIG = transformers.LlamaConfig(
    vocab_size=16384,
    hidden_size=128,
    intermediate_size=512,
    num_hidden_layers=12,
    num_attention_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)


def finetune(model, batches, guarded):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    guard = oomguard.Guard(model, optimizer) if guarded else None

    def compute_loss(texts):
        return model(texts, labels=texts).loss

    for step, texts in enumerate(batches):
        if guard:
            loss = guard.backward(compute_loss, texts)
            guard.step()
        else:
            loss = compute_loss(texts)
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.5f}", f"with {', '.join(guard.stats.remedies)}" if guard else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--free", default="52MiB", help="the memory left beside the weights")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This example needs a CUDA device, since offloading frees nothing on a CPU.")
    model = transformers.LlamaForCausalLM(CONFIG)
    batches = torch.randint(CONFIG.vocab_size, (args.steps, 2, 256), device="cuda")

    finetune(copy.deepcopy(model).cuda(), batches, guarded=False)
    print(
        f"Without a limit it took {torch.cuda.max_memory_allocated() >> 20} MiB. Now with {args.free} free:"
    )
    model.cuda()
    with oomguard.testing.memory_limit(args.free):  # Only to provoke an OOM. Leave it out of a real run.
        finetune(model, batches, guarded=True)


if __name__ == "__main__":
    main()
