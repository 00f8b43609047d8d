"""Tiny runs of other people's torch code, each a `make` and a `step` that returns its loss.

`python -m tests.interop.torch_runs FOLDER` resumes every run that has a checkpoint in FOLDER/NAME.
"""

import hashlib
import json
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import confser as cs
from confser.interop.torch import GlobalRandomState

RUNS = {}


def state_of(model, optimizer=None, **others):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = optimizer or optim.AdamW(trained, 0.01)
    return {"model": model, "optimizer": optimizer, "random": GlobalRandomState(), "step": 0, **others}


def descend(state, loss_of):
    def closure():
        state["optimizer"].zero_grad()
        (loss := loss_of(state["model"])).backward()
        return loss

    loss = state["optimizer"].step(closure).item()
    state["step"] += 1
    return loss


def add(name, build, step):
    def make():
        torch.manual_seed(0)
        return build()

    RUNS[name] = make, step


def small_net():
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.Dropout(0.2), nn.Linear(4, 2, bias=False))


def small_step(state):
    return descend(state, lambda model: model(torch.randn(5, 3)).square().mean())


def subclasses_in(module, base):
    return {
        name: each
        for name, each in vars(module).items()
        if isinstance(each, type) and issubclass(each, base) and each is not base and name[0] != "_"
    }


# torch.optim


def optimized(kind):
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3, "lr": 0.1}, "RMSprop": {"centered": True}}
    model = nn.Embedding(9, 2, sparse=True) if kind is optim.SparseAdam else small_net()
    return state_of(model, kind(model.parameters(), **options.get(kind.__name__, {})))


def sparse_step(state):
    return descend(state, lambda model: model(torch.randint(9, (4,))).square().sum())


for name, kind in subclasses_in(optim, optim.Optimizer).items():
    add(name, partial(optimized, kind), sparse_step if kind is optim.SparseAdam else small_step)

SCHEDULES = {
    "LambdaLR": lambda o: lr.LambdaLR(o, lambda count: 0.9**count),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, partial(pow, 0.9)),
    "StepLR": lambda o: lr.StepLR(o, 3),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [1, 3, 3]),
    "ConstantLR": lambda o: lr.ConstantLR(o, total_iters=3),
    "LinearLR": lr.LinearLR,
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, power=2),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 3),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 1, 2),
    "CyclicLR": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda cycle: 1 / cycle),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, 0.1, total_steps=9, three_phase=True),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1, cooldown=1),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), SCHEDULES["LambdaLR"](o)], [3]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.ExponentialLR(o, 0.9)]),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.1, anneal_epochs=3),
}


def scheduled(schedule):
    state = state_of(small_net())
    return state | {"schedule": schedule(state["optimizer"])}


def scheduled_step(state):
    loss = small_step(state)
    state["schedule"].step(*[state["step"]] * isinstance(state["schedule"], lr.ReduceLROnPlateau))
    return loss


for name in [*subclasses_in(lr, lr.LRScheduler), "SWALR"]:
    add(name, lambda name=name: scheduled(SCHEDULES[name]), scheduled_step)


def averaged(**options):
    model = nn.Sequential(nn.BatchNorm1d(3), small_net())
    return state_of(model, average=swa_utils.AveragedModel(model, **options).eval())


def averaged_step(state):
    loss = small_step(state)
    state["average"].update_parameters(state["model"])
    return loss + state["average"](torch.ones(2, 3)).sum().item()


add("SWA", averaged, averaged_step)
add("EMA", partial(averaged, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)), averaged_step)


# Transformers

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "attention_dropout": 0.1}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
HALVES = {
    f"{half}_{size}": value
    for half in ("encoder", "decoder")
    for size, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
} | {"d_model": 16, "vocab_size": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 32}
T5 |= {"decoder_start_token_id": 0}
IMAGES = SIZES | {"image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
WAVES = SIZES | {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "mask_time_prob": 0.0}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}


def words(step):
    # The lengths rise and fall, which caches of positions follow.
    ids = torch.randint(3, 32, (2, (6, 12, 10, 7)[step % 4]))
    return {"input_ids": ids, "labels": ids}


def labelled(name, *shape):
    return lambda step: {name: torch.randn(2, *shape), "labels": torch.tensor([0, 1])}


def speech(step):
    return {"input_features": torch.randn(2, 4, 16), "labels": words(step)["labels"]}


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
ARCHITECTURES = {
    ("CausalLM", words): {
        "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32},
        "llama": DECODER | {"max_position_embeddings": 8, "rope_parameters": DYNAMIC},
        "mistral": DECODER,
        "qwen2": DECODER | {"tie_word_embeddings": True},
        "gemma2": DECODER,
        "phi": DECODER,
        "gpt_neox": TEXT,
        "opt": TEXT | {"ffn_dim": 16, "word_embed_proj_dim": 16},
        "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2, "vocab_size": 32},
        "mamba": {"hidden_size": 8, "state_size": 2, "num_hidden_layers": 1, "vocab_size": 32},
        "xglm": {"d_model": 16, "ffn_dim": 16, "num_layers": 1, "attention_heads": 2, "vocab_size": 32}
        | {"max_position_embeddings": 16},
        "mixtral": EXPERTS | {"num_local_experts": 3, "router_jitter_noise": 0.1},
        "olmoe": EXPERTS | {"num_experts": 3},
        "qwen3_moe": EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8},
    },
    ("MaskedLM", words): {
        "bert": TEXT,
        "roberta": TEXT,
        "albert": TEXT | {"embedding_size": 8},
        "deberta-v2": TEXT | {"relative_attention": True},
    },
    ("Seq2SeqLM", words): {
        "t5": T5,
        "bart": HALVES,
        "m2m_100": HALVES | {"max_position_embeddings": 8, "encoder_layerdrop": 0, "decoder_layerdrop": 0},
    },
    ("ImageClassification", labelled("pixel_values", 3, 16, 16)): {
        "vit": IMAGES,
        "beit": IMAGES | {"use_relative_position_bias": True},
        "dinov2": IMAGES,
        "swin": {"image_size": 16, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
        "resnet": STAGES | {"embedding_size": 8},
        "convnext": STAGES | {"num_stages": 2, "drop_path_rate": 0.2},
    },
    ("AudioClassification", labelled("input_values", 64)): {
        "wav2vec2": WAVES,
        "hubert": WAVES,
        "wav2vec2-conformer": WAVES | {"position_embeddings_type": "rotary", "conv_depthwise_kernel_size": 3},
    },
    ("SpeechSeq2Seq", speech): {
        "whisper": HALVES | {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 16},
    },
}


def transformer(task, kind, options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


def warmed_up(model):
    from transformers import get_cosine_schedule_with_warmup

    state = state_of(model)
    return state | {"schedule": get_cosine_schedule_with_warmup(state["optimizer"], 1, 9)}


def transformer_step(batch, state):
    inputs = batch(state["step"])
    loss = descend(state, lambda model: model(**inputs).loss)
    state["schedule"].step()
    return loss


for (task, batch), kinds in ARCHITECTURES.items():
    for kind, options in kinds.items():
        build = partial(transformer, task, kind, options)
        add(kind, lambda build=build: warmed_up(build()), partial(transformer_step, batch))


# peft

LAYERS = {"target_modules": ["q_proj", "o_proj"]}
PROMPTS = {"num_virtual_tokens": 2}
METHODS = {
    "Lora": LAYERS | {"r": 2, "lora_dropout": 0.1, "modules_to_save": ["lm_head"]},
    "Lora with DoRA": LAYERS | {"r": 2, "use_dora": True},
    "AdaLora": LAYERS | {"init_r": 4, "target_r": 2, "tinit": 0, "tfinal": 1, "deltaT": 2, "total_step": 8},
    "IA3": LAYERS | {"feedforward_modules": []},
    "LoHa": LAYERS | {"r": 2, "rank_dropout": 0.2},
    "LoKr": LAYERS | {"r": 2},
    "OFT": LAYERS | {"r": 0, "oft_block_size": 4},
    "HRA": LAYERS | {"r": 2},
    "Vera": LAYERS | {"r": 2, "save_projection": False},
    "VBLoRA": LAYERS | {"r": 2, "vector_length": 4, "num_vectors": 4},
    "FourierFT": LAYERS | {"n_frequency": 8},
    "LNTuning": {"target_modules": ["input_layernorm"]},
    "PromptTuning": PROMPTS,
    "PrefixTuning": PROMPTS,
    "PromptEncoder": PROMPTS | {"encoder_hidden_size": 8},
}


def adapted(method, options):
    import peft

    config = getattr(peft, f"{method.split()[0]}Config")(task_type="CAUSAL_LM", **options)
    return warmed_up(peft.get_peft_model(transformer("CausalLM", "llama", DECODER), config))


def adapted_step(state):
    loss = transformer_step(words, state)
    if allocate := getattr(state["model"].base_model, "update_and_allocate", None):
        allocate(state["step"])
    return loss


for method, options in METHODS.items():
    add(method, partial(adapted, method, options), adapted_step)


# torchmetrics

METRICS = {
    "MeanMetric": lambda tm: tm.MeanMetric(),
    "CatMetric": lambda tm: tm.CatMetric(),
    "Accuracy": lambda tm: tm.Accuracy("binary"),
    "AUROC": lambda tm: tm.AUROC("binary"),
    "PearsonCorrCoef": lambda tm: tm.PearsonCorrCoef(),
    "MinMaxMetric": lambda tm: tm.MinMaxMetric(tm.MeanSquaredError()),
    "Running": lambda tm: tm.wrappers.Running(tm.MeanSquaredError(), 3),
    "BootStrapper": lambda tm: tm.BootStrapper(tm.MeanSquaredError(), 3, sampling_strategy="multinomial"),
    "CompositionalMetric": lambda tm: tm.Precision("binary") + tm.Recall("binary"),
    "MetricCollection": lambda tm: tm.MetricCollection(
        [tm.Precision("binary"), tm.Recall("binary"), tm.AUROC("binary"), tm.AveragePrecision("binary")]
    ),
}


def measured(metric):
    import torchmetrics

    return {"metric": metric(torchmetrics), "random": GlobalRandomState()}


def measured_step(name, state):
    metric, given = state["metric"], (torch.rand(8), (torch.arange(8) % 2).float())
    labels = given[1] if name == "PearsonCorrCoef" else given[1].long()
    metric.update(*(given[:1] if name in ("MeanMetric", "CatMetric") else (given[0], labels)))
    result = metric.compute()
    return sum(each.sum().item() for each in (result.values() if isinstance(result, dict) else [result]))


for name, metric in METRICS.items():
    add(name, partial(measured, metric), partial(measured_step, name))


def carry_on(name, state):
    """What two more steps give, told with no help from confser."""
    losses = [RUNS[name][1](state) for _ in range(2)]
    weights = hashlib.sha256()
    for tensor in state["model"].state_dict().values() if "model" in state else ():
        weights.update(tensor.numpy().tobytes())
    return {"losses": losses, "weights": weights.hexdigest()}


def resumed(folder):
    try:
        cs.Checkpoints(folder).restore(state := RUNS[folder.name][0]())
        return carry_on(folder.name, state)
    except Exception as error:  # It fails the test of this run, and not those of the others.
        return repr(error)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    root = Path(sys.argv[1])
    results = {folder.name: resumed(folder) for folder in root.iterdir()}
    (root / "resumed.json").write_text(json.dumps(results))
