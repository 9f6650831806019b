"""Tiny random models with towers or with recurrent layers, each saved with its tokenizer and processor."""

import transformers

from tests.kinds.tiny import IDS, SIZES, WORDS, save, tokenizer

TEXT = IDS | SIZES | {"max_position_embeddings": 128}
# Optimum takes the cache's shape from these keys, for some types of model without `num_key_value_heads`.
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
TOWERS = {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8}
# The tokens that mark a picture or a sound come after the words.
MARKED = DECODER | {"vocab_size": WORDS + 8, "max_position_embeddings": 256}
MAMBA = IDS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
LINEAR_ATTENTION = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
RECURRENT = {
    "MambaForCausalLM": MAMBA,
    "Qwen3_5ForCausalLM": DECODER | LINEAR_ATTENTION,
    "Lfm2ForCausalLM": DECODER | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "JambaForCausalLM": DECODER
    | {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
    | {"mamba_d_state": 4, "use_mamba_kernels": False},
    "RecurrentGemmaForCausalLM": DECODER | {"num_hidden_layers": 3, "lru_width": 16},
}


def marking_tokenizer(**marks):
    """The usual tokenizer, with a further token under each of these names, in their order."""
    made = tokenizer()
    made.add_special_tokens({"bos_token": "[CLS]", "eos_token": "[SEP]"})
    made.add_tokens(list(marks.values()), special_tokens=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made.backend_tokenizer,
        extra_special_tokens=marks,
        model_input_names=["input_ids", "attention_mask"],
        **made.special_tokens_map,
    )


def clip_pictures():
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE)


def siglip_pictures(**settings):
    return transformers.SiglipImageProcessorPil(size=SQUARE, **settings)


def clip(folder):
    return save(folder, "CLIPModel", marking_tokenizer(), clip_pictures(), **TOWERS)


def siglip(folder):
    words = tokenizer()
    words.model_input_names = words.init_kwargs["model_input_names"] = ["input_ids"]
    return save(folder, "SiglipModel", words, siglip_pictures(), text_config=TEXT, vision_config=VISION)


def llava(folder, has_processor=True):
    words, pictures = marking_tokenizer(image_token="<image>"), clip_pictures()
    processor = transformers.LlavaProcessor(pictures, words, 8, "default", num_additional_image_tokens=1)
    return save(
        folder,
        "LlavaForConditionalGeneration",
        *([processor] if has_processor else [words, pictures]),
        text_config=MARKED | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=WORDS,
        vision_feature_layer=-1,
    )


def gemma3(folder):
    words = marking_tokenizer(image_token="<soft>", boi_token="<start>", eoi_token="<end>")
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size=SQUARE), words, image_seq_length=4
    )
    return save(
        folder,
        "Gemma3ForConditionalGeneration",
        processor,
        text_config=MARKED,
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=WORDS,
        boi_token_index=WORDS + 1,
        eoi_token_index=WORDS + 2,
    )


def paligemma(folder):
    words = marking_tokenizer(image_token="<image>")
    processor = transformers.PaliGemmaProcessor(siglip_pictures(image_seq_length=16), words)
    return save(
        folder,
        "PaliGemmaForConditionalGeneration",
        processor,
        text_config=MARKED | {"model_type": "gemma", "vocab_size": len(words)},
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=WORDS,
        projection_dim=16,
        hidden_size=16,
    )


def qwen2_vl(folder):
    """Its processor needs torchvision, for videos."""
    words = marking_tokenizer(image_token="<image>", video_token="<video>", start_token="<start>")
    size = {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10000.0}
    return save(
        folder,
        "Qwen2VLForConditionalGeneration",
        words,
        transformers.Qwen2VLImageProcessorPil(size=size, patch_size=8),
        text_config=MARKED | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 8},
        image_token_id=WORDS,
        video_token_id=WORDS + 1,
        vision_start_token_id=WORDS + 2,
    )


def idefics3(folder):
    words = marking_tokenizer(image_token="<image>")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes), words, image_seq_len=4
    )
    return save(
        folder,
        "Idefics3ForConditionalGeneration",
        processor,
        text_config=MARKED | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=WORDS,
        pad_token_id=0,
    )


def blip(folder):
    processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(size=SQUARE), tokenizer())
    text = TEXT | {"encoder_hidden_size": 16, "sep_token_id": 2}
    return save(folder, "BlipForConditionalGeneration", processor, text_config=text, vision_config=VISION)


def qwen2_audio(folder, has_processor=True):
    words = marking_tokenizer(audio_token="<sound>", audio_bos_token="<start>", audio_eos_token="<end>")
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2)
    encoder = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    return save(
        folder,
        "Qwen2AudioForConditionalGeneration",
        *([transformers.Qwen2AudioProcessor(extractor, words)] if has_processor else [extractor]),
        text_config=MARKED | {"model_type": "qwen2"},
        audio_config=encoder | {"num_mel_bins": 8, "max_source_positions": 100},
        audio_token_index=WORDS,
    )


def segformer(folder):
    stages = {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16], "sr_ratios": [2, 1]}
    stages |= {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    pictures = transformers.ViTImageProcessorPil(size=SQUARE)
    return save(
        folder, "SegformerForSemanticSegmentation", pictures, **stages, decoder_hidden_size=8, num_labels=3
    )
