"""Llama through transformers: `python llama.py trainer|lora|generate|7b`."""

import sys

import torch
import transformers

how = sys.argv[1]
small = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "vocab_size": 2000}
heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
config = transformers.LlamaConfig(**{} if how == "7b" else small | heads)
model = transformers.LlamaForCausalLM(config)
tokens = torch.randint(config.vocab_size, (64, 2048 if how == "7b" else 128))

if how == "generate":
    output = model.cuda().half().generate(tokens[:2].cuda(), max_new_tokens=8, do_sample=True)
    print(tuple(output.shape), len(output[0].tolist()))
elif how == "7b":
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for batch in tokens.cuda().split(1):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
else:
    if how == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=4,
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
        dataloader_num_workers=2,
        gradient_checkpointing=how == "lora",
        bf16=how == "lora",
        fp16=how == "trainer",
    )
    rows = [{"input_ids": each, "labels": each} for each in tokens]
    transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8]).train()
    print("trained")
