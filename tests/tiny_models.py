"""Tiny language, vision-language and image-text models with random weights, and tokenisers of both kinds."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXT = ["There are two red boats on the sea.", "An aerial view of one yellow plane, in the desert!", "Describe it"]
SMOL_MARKERS = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"]
VICUNA = (
    "{% for message in messages %}{{ message['role'].upper() + ': ' }}{% for part in message['content'] %}"
    "{{ '<image>\\n' if part['type'] == 'image' else part['text'] + ' ' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %}"
)
# Large first weights make each token depend on all before it.
SHAPE = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.3)


def byte_level(markers):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=markers, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([f" {text}" for text in TEXT], trainer)
    return tokenizer


def sentence_piece(markers):
    """Like LLaMA's: a sign for the space, and a token for each byte that it has no letter for."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer.train_from_iterator(TEXT, trainers.BpeTrainer(special_tokens=markers + byte_tokens, show_progress=False))
    saved = json.loads(tokenizer.to_str())
    saved["added_tokens"] = saved["added_tokens"][: len(markers)]
    return Tokenizer.from_str(json.dumps(saved))


def save_siglip(folder):
    tokenizer = byte_level(["<pad>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    shape = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    text = shape | dict(vocab_size=tokenizer.get_vocab_size(), bos_token_id=None, eos_token_id=1)
    config = transformers.SiglipConfig(text_config=text, vision_config=shape | dict(image_size=32, patch_size=8))
    transformers.SiglipModel(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@torch.random.fork_rng(devices=[])
def save(kind, folder):
    torch.manual_seed(0)
    if kind == "siglip":
        return save_siglip(folder)
    markers = {"llava": ["<s>", "</s>", "<image>"], "idefics3": SMOL_MARKERS, "smolvlm": SMOL_MARKERS}.get(kind)
    tokenizer = sentence_piece(markers) if kind == "llava" else byte_level(markers or ["<start>", "<end>"])
    text = SHAPE | dict(num_key_value_heads=2, vocab_size=tokenizer.get_vocab_size() + 3)
    text |= dict(bos_token_id=0, eos_token_id=1, pad_token_id=None)
    if markers is None:
        config = transformers.AutoConfig.for_model(kind, **text, tie_word_embeddings=True)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        vision = SHAPE | dict(image_size=32, patch_size=8)
        own = dict(scale_factor=2, pad_token_id=None)
        if kind == "llava":
            vision, own = vision | dict(model_type="clip_vision_model"), {}
        own |= dict(text_config=text | dict(model_type="llama"), vision_config=vision)
        config = transformers.AutoConfig.for_model(kind, **own, image_token_id=tokenizer.token_to_id("<image>"))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder, max_shard_size="100KB" if kind == "llava" else "1GB")
    tokenizer.save(str(folder / "tokenizer.json"))
    processor = {"image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    if kind == "llava":
        processor |= {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32}
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": VICUNA}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
