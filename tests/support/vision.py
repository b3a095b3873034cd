"""Tiny vision models, and pictures for them to see."""

import numpy as np
import transformers as tf
from PIL import Image

from support import tiny

EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "image_size": 28}


EYE |= {"patch_size": 14, "initializer_range": 0.2}


def picture(seed, size=(40, 30)):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def llava():
    tokenizer = tiny.tokenizer("sentencepiece")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    processor = tf.LlavaProcessor(images, tokenizer, 14, "default", num_additional_image_tokens=1)
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(num_attention_heads=2, **EYE),
        text_config=tiny.config(vocab_size=len(tokenizer)),
        image_token_index=processor.image_token_id,
    )
    return tf.LlavaForConditionalGeneration(config), processor


def mllama():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|image|>"]})
    processor = tf.MllamaProcessor(
        tf.MllamaImageProcessorPil(size={"height": 28, "width": 28}), tokenizer
    )
    eye = EYE | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 32}
    text = tiny.SIZES | {"num_hidden_layers": 3, "cross_attention_layers": [1], "pad_token_id": 0}
    text |= {
        "vocab_size": tiny.VOCABULARY,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = tf.MllamaConfig(
        vision_config=eye | {"intermediate_layers_indices": [0]},
        text_config=text,
        image_token_index=processor.image_token_id,
    )
    model = tf.MllamaForConditionalGeneration(config)
    for name, weight in model.named_parameters():
        if name.endswith("_gate"):  # they start shut, and the image would have no effect
            weight.data.fill_(1)
    return model, processor
