"""Kill it whenever you like, and run it again: `python transformers_train.py [URL]`."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from wdcp.integrations.transformers import train

url = sys.argv[1] if len(sys.argv) > 1 else "runs/transformers"

set_seed(0)
config = GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
counting = (torch.randint(64, (352, 1)) + torch.arange(16)) % 64
rows = [{"input_ids": row, "labels": row} for row in counting]

arguments = TrainingArguments(
    use_cpu=not torch.cuda.is_available(),
    num_train_epochs=2,
    learning_rate=3e-3,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    logging_steps=10,
    save_strategy="no",
)
trainer = Trainer(
    GPT2LMHeadModel(config), arguments, train_dataset=rows[32:], eval_dataset=rows[:32]
)
train(trainer, url, keep_best=("eval_loss", "min", 1))
