"""The README's example, cell by cell: a pretrained model, its own tokenizer and real text."""

SET_UP = """
from pydoc_data.topics import topics

import datasets
import transformers
import trainlab

tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.add_special_tokens({"pad_token": "[PAD]"})
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

paragraphs = [" ".join(each.split()) for page in topics.values() for each in page.split("\\n\\n")]
texts = [each for each in paragraphs if each[:1].isalpha() and each.endswith(".")]
data = datasets.Dataset.from_dict({"text": texts}).map(
    lambda rows: tokenizer(rows["text"], truncation=True, max_length=32, padding="max_length"),
    batched=True,
).train_test_split(test_size=16, seed=0)

trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "run",
        max_steps=6,
        per_device_train_batch_size=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        save_only_model=True,
        load_best_model_at_end=True,
        report_to=[],
    ),
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
)
"""
