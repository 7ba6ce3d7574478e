"""The README's example: a pretrained model, its own tokenizer and real text."""

CELL = """
from pydoc_data.topics import topics  # real text that comes with Python
import datasets, transformers, trainlab

tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.add_special_tokens({"pad_token": "[PAD]"})
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
lines = [line for line in "".join(topics.values()).splitlines() if line[:1].isupper()]
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments("run", max_steps=5, logging_steps=1),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    datasets.Dataset.from_dict(tokenizer(lines, padding=True)),
)
trainlab.lab(trainer)
"""
