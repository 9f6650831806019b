"""Tiny random sentence-transformers models, saved by the library or as its earlier versions saved them."""

import json

import torch

from tests.kinds.tiny import save, tokenizer

TEXTS = ["A cat.", "A rather longer text", "Hm"]


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def save_new(folder, name="BertModel", pooling="mean", dense=True, padding="right", **settings):
    """As the installed version saves a model with pooling, a dense layer and normalising."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    save(folder.with_name("body"), name, tokenizer())
    body = Transformer(str(folder.with_name("body")), processor_kwargs={"padding_side": padding})
    modules = [body, Pooling(16, pooling)]
    if dense:
        torch.manual_seed(0)
        modules.append(Dense(modules[1].get_embedding_dimension(), 12))
    model = SentenceTransformer(modules=[*modules, Normalize()], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)


def save_old(folder, name="BertModel", pooling=None, **sizes):
    """As all-MiniLM-L6-v2 is on the Hub: with switches for the pooling, and no folder for Normalize."""
    save(folder, name, tokenizer(), **sizes)
    parts = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{part}"}
        for index, (path, part) in enumerate(parts.items())
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 14, "do_lower_case": False})
    switches = {"word_embedding_dimension": sizes.get("hidden_size", 16), "pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", switches | (pooling or {}))


def encode(folder, texts=TEXTS):
    """The library's own embeddings."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts)
