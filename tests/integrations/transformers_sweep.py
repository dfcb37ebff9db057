"""Every model type of the installed transformers that builds small: "allsum" must match "eager", or refuse.

python -m tests.integrations.transformers_sweep [MODEL_TYPE ...]
"""

import argparse
import collections
import contextlib
import inspect
import io
import re
import resource
import warnings
from unittest import mock

import huggingface_hub.constants
import torch
import transformers
from torch.nn.functional import pad
from transformers.models.auto import modeling_auto

import allsum.integrations.transformers  # noqa: F401
from tests.integrations.small_models import VOCABULARY, build, model_class, require_small, small_configs

TOLERANCE = 1e-3  # of the largest output
MOST_BYTES = 8 << 30  # of address space, so that a model with huge activations fails alone
REFUSAL = "not supported|cannot use"
LENGTH, PROMPT = 14, 9
PADDINGS = {"no": slice(0), "left": slice(3), "right": slice(10, None)}
FAILURES = ("wrong", "crashed")
LANGUAGE_MODELS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}


def text(padding, length=LENGTH):
    tokens = torch.randint(5, 60, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[1, PADDINGS[padding]] = 0
    return {"input_ids": tokens[:, :length], "attention_mask": mask[:, :length]}


def main_output(outputs):
    return outputs.logits if getattr(outputs, "logits", None) is not None else outputs[0]


def second_mask(model, inputs):
    """A diffusion model's decoder takes the padding again."""
    canvas = getattr(model.config, "canvas_length", None)
    return {"decoder_attention_mask": pad(inputs["attention_mask"], (0, canvas), value=1)} if canvas else {}


def forward(model, padding, length=LENGTH, **options):
    """The outputs of the tokens that are not padding."""
    inputs = text(padding, length)
    is_language_model = model.can_generate() or model.config.model_type in LANGUAGE_MODELS
    if hasattr(model.config, "vision_config") and not is_language_model:  # CLIP and its kin need both
        options["pixel_values"] = image(model.config.vision_config)
        inputs["input_ids"][:, min(length, PROMPT) - 1] = VOCABULARY - 1  # the end of text, whose output they take
    options |= second_mask(model, inputs)
    if model.config.is_encoder_decoder:
        return main_output(model(**inputs, decoder_input_ids=text("no")["input_ids"], **options))
    output = main_output(model(**inputs, **options))
    if output.ndim != 3 or output.shape[1] > length:
        return output
    return output[inputs["attention_mask"][:, -output.shape[1] :].bool()]


def generate(model, padding, cache):
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    return torch.stack(model.generate(**text(padding, PROMPT), cache_implementation=cache, **options).logits)


def extend(model, padding):
    """Several new tokens against a cache."""
    cache, inputs = model(**text(padding, PROMPT), use_cache=True).past_key_values, text(padding)
    assert cache is not None
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {keyword: cache, "attention_mask": inputs["attention_mask"], **second_mask(model, inputs)}
    return model(inputs["input_ids"][:, PROMPT:], **options).logits


def image(config):
    size = getattr(config, "image_size", 64)
    shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    return torch.randn(2, *shape)


def cases(kind):
    parameters = inspect.signature(kind.forward).parameters
    if kind.main_input_name == "pixel_values":
        return {"an image": lambda model: main_output(model(image(model.config)))}
    if kind.main_input_name == "input_values":
        return {"a sound": lambda model: main_output(model(torch.randn(2, 4000)))}
    found = {f"{padding} padding": lambda model, padding=padding: forward(model, padding) for padding in PADDINGS}
    found["inside the window"] = lambda model: forward(model, "no", 4)
    if "logits_to_keep" in parameters:
        found["last logits"] = lambda model: forward(model, "no", logits_to_keep=3)
    for padding in ("no", "left") if kind.can_generate() else ():
        found[f"{padding} padding, new tokens"] = lambda model, padding=padding: extend(model, padding)
        for cache in (None, "static"):
            name = f"{padding} padding, {cache or 'default'} cache"
            found[name] = lambda model, arguments=(padding, cache): generate(model, *arguments)
    return found


def run(case, model):
    torch.manual_seed(0)  # for the inputs, and for models that draw numbers in inference
    with torch.no_grad():
        return case(model).float()


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def verdict_on(error):
    return "refused" if isinstance(error, ValueError) and re.search(REFUSAL, str(error)) else "crashed"


def small_eager_model(model_type, kind):
    """The first small config on which transformers itself works."""
    errors = []
    for fields in small_configs(model_type):
        try:
            require_small(kind, config := transformers.CONFIG_MAPPING[model_type](**fields))
            model = build(kind, config, "eager")
            assert run(next(iter(cases(kind).values())), model).std() > 0, "its output is constant, or NaN"
            return config, model
        except Exception as error:
            errors.append(describe(error))
    raise LookupError(errors[0])


def check(model_type):
    """A verdict on one model type, and its details."""
    try:
        if (kind := model_class(model_type)) is None:
            return "no model", ""
        if kind.main_input_name not in ("input_ids", "pixel_values", "input_values"):
            return "not built", f"it takes {kind.main_input_name}"
        config, eager = small_eager_model(model_type, kind)
    except Exception as error:
        return "not built", describe(error).removeprefix("LookupError: ")
    try:
        ours = build(kind, config, "allsum")
    except Exception as error:  # some look the name up in a table of their own
        return "refused" if error.args == ("allsum",) else verdict_on(error), describe(error)

    results = collections.defaultdict(list)
    functions = transformers.AttentionInterface._global_mapping
    with mock.patch.dict(functions, allsum=mock.Mock(wraps=functions["allsum"])):
        for name, case in cases(kind).items():
            try:
                expected = run(case, eager)
            except Exception:  # transformers cannot do this with this model
                continue
            if not expected.isfinite().all():
                continue
            try:
                difference = float((run(case, ours) - expected).abs().max() / expected.abs().max())
            except Exception as error:
                results[verdict_on(error)].append(f"{name}: {describe(error)}")
            else:
                results["matches" if difference <= TOLERANCE else "wrong"].append(f"{name}: {difference:.0e}")
        is_used = functions["allsum"].called
    for verdict in (*FAILURES, "refused"):
        if results[verdict]:
            return verdict, f"{len(results[verdict])} cases, as in {results[verdict][0]}"
    return "matches" if is_used else "never calls allsum", f"{len(results['matches'])} cases"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(transformers.CONFIG_MAPPING.keys()))
    model_types, counts = parser.parse_args().model_types, collections.defaultdict(collections.Counter)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a model on the hub
    warnings.simplefilter("ignore")
    for model_type in model_types:
        with contextlib.redirect_stdout(io.StringIO()):  # some models print
            verdict, details = check(model_type)
        counts["causal and text encoders" if model_type in LANGUAGE_MODELS else "others"][verdict] += 1
        print(f"{model_type:32} {verdict:20}{details}", flush=True)
    for group, verdicts in counts.items():
        print(f"transformers {transformers.__version__}, {verdicts.total()} {group}: {dict(verdicts.most_common())}")
    raise SystemExit(any(verdicts[verdict] for verdicts in counts.values() for verdict in FAILURES))


if __name__ == "__main__":
    main()
