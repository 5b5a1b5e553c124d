"""GRPO with TRL on a CPU: a tiny model learns to write the letter that its prompt names."""

import argparse

from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

LETTERS = "abcd"

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--loss-type", default=GRPOConfig.loss_type)
parser.add_argument("--accumulation-steps", type=int, default=1)
args = parser.parse_args()
set_seed(args.seed)

vocabulary = {token: number for number, token in enumerate([".", *LETTERS])}
letters = Tokenizer(models.WordLevel(vocabulary, unk_token="."))
letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
letters.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=".", pad_token=".")
size = dict(vocab_size=len(vocabulary), n_positions=16, n_embd=32, n_layer=1, n_head=2)
model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))


def share_right(prompts, completions, **_):
    return [text.count(prompt) / 4 for prompt, text in zip(prompts, completions, strict=True)]


config = GRPOConfig(
    output_dir="out",
    seed=args.seed,
    loss_type=args.loss_type,
    disable_dropout=True,
    max_steps=60,
    learning_rate=3e-3,
    per_device_train_batch_size=64 // args.accumulation_steps,
    gradient_accumulation_steps=args.accumulation_steps,
    max_completion_length=4,
    logging_steps=2,
    gradient_checkpointing=False,
    bf16=False,
    use_cpu=True,
    report_to="none",
)
prompts = Dataset.from_dict({"prompt": list(LETTERS) * 16})
GRPOTrainer(model, share_right, config, prompts, processing_class=tokenizer).train()
