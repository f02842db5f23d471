"""Chat with a signed, quantized SmolLM2-135M. The first run makes the key and the model in this folder."""

import sys
from pathlib import Path

import apr.torch
from apr.security import SigningKey

if not Path("smollm.apr").exists():
    key = SigningKey.generate()
    key.public_key.save("smollm.pub")
    apr.convert("hf://HuggingFaceTB/SmolLM2-135M-Instruct", "smollm.apr", quantize="q8_0", sign=key)

model, tokenizer = apr.torch.from_pretrained("smollm.apr", trust="smollm.pub")
chat = []
print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
for line in sys.stdin:
    chat.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=200)[0, prompt["input_ids"].shape[1] :]
    chat.append({"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)})
    print(chat[-1]["content"], flush=True)
