"""Fine-tune DistilGPT-2 on Python's own documentation, with too little memory for a batch.

python examples/finetune.py           # all the weights
python examples/finetune.py --lora    # adapters only; needs peft
"""

import argparse
import tempfile
from contextlib import nullcontext
from pydoc_data.topics import topics

import transformers

import oomguard

MODEL = "distilbert/distilgpt2"
LENGTH = 128  # Longer paragraphs are cut to this many tokens.
# Each run would draw other dropout masks, which would blur the comparison.
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def load_model(lora):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **NO_DROPOUT)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return model


def finetune(lora, steps, free=None, guarded=False):
    """Returns each step's loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")]
    data = [tokenizer(text, truncation=True, max_length=LENGTH) for text in paragraphs if len(text) > 40]
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=8,
            max_steps=steps,
            learning_rate=2e-3 if lora else 1e-4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = transformers.Trainer(load_model(lora), arguments, collator, data)
        trainer.remove_callback(transformers.PrinterCallback)
        if guarded:
            oomguard.guard_trainer(trainer)  # This line is all that it takes.
        with oomguard.testing.memory_limit(free) if free else nullcontext():
            trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--free", help="the memory left for training, such as 1GiB")
    args = parser.parse_args(argv)
    free = args.free or ("512MiB" if args.lora else "1536MiB")

    unlimited = finetune(args.lora, args.steps)
    try:
        finetune(args.lora, args.steps, free)
        print(f"With {free} free, even the unguarded run fits. Give a smaller --free.")
    except (RuntimeError, MemoryError) as error:
        if not oomguard.is_oom(error):
            raise
        print(f"With {free} free, the unguarded run dies: {str(error).splitlines()[0]}")
    guarded = finetune(args.lora, args.steps, free, guarded=True)

    print("step  no limit   guarded")
    for step, (expected, found) in enumerate(zip(unlimited, guarded, strict=True), 1):
        print(f"{step:4}  {expected:8.5f}  {found:8.5f}")


if __name__ == "__main__":
    main()
