"""Pipelines of the real libraries, around tiny models with random weights."""

import string

import torch
import transformers

from models import DEVICE

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a good bad film very one , .".split()
POSITIONS = 40


def bert_tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=POSITIONS)


def bert_config(**settings):
    return transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=POSITIONS,
        initializer_range=0.3,
        **settings,
    )


def save_bert(kind, folder, **settings):
    kind(bert_config(**settings)).save_pretrained(folder)
    bert_tokenizer().save_pretrained(folder)


def text_classifier():
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(bert_config(id2label={0: "no", 1: "yes"}))
    return transformers.pipeline(
        "text-classification", model=model.eval(), tokenizer=bert_tokenizer(), device=DEVICE
    )


def clip_tokenizer(length):
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=length)


def text_to_image():
    import diffusers

    torch.manual_seed(0)
    tokenizer = clip_tokenizer(12)
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=12,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=2, mid_block_add_attention=False
    )
    pipe = diffusers.StableDiffusionPipeline(
        vae.eval(),
        transformers.CLIPTextModel(text).eval(),
        tokenizer,
        unet.eval(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)
