"""Saves a small model's logits for the benchmarks: `python -m benchmarks.real_logits`."""

import torch

from .peers.flashinfer_modules import CACHE

MODEL, VOCABULARY, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, 32
FILE = CACHE / "smollm2-logits.pt"


def main() -> None:
    """The rows are the steps of a sampled answer, so some are nearly certain and others open."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chat = [{"role": "user", "content": "Tell me a story about a lighthouse keeper."}]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    torch.manual_seed(0)
    answer = model.generate(
        **prompt,
        do_sample=True,
        min_new_tokens=ROWS,
        max_new_tokens=ROWS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    torch.save(torch.cat(answer.logits), FILE)


if __name__ == "__main__":
    main()
