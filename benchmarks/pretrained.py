"""Five pretrained models that the kernels were not designed around.

They are downloaded on first use.
"""

import torch
import transformers as hf
from torch import nn


class FirstOutput(nn.Module):
    """Takes the named inputs by position and returns one tensor, so that every peer can take it."""

    def __init__(self, model, names, **options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)), **self.options)[0]


def bert_base():
    model = hf.BertModel.from_pretrained("google-bert/bert-base-uncased", add_pooling_layer=False)
    return FirstOutput(model, ["input_ids"]), (torch.randint(30000, (1, 128)),)


def resnet50():
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return FirstOutput(model, ["pixel_values"]), (torch.randn(1, 3, 224, 224),)


def dinov2_small():
    model = hf.Dinov2Model.from_pretrained("facebook/dinov2-small")
    return FirstOutput(model, ["pixel_values"]), (torch.randn(1, 3, 224, 224),)


def whisper_tiny():
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = torch.randn(1, 80, 3000), torch.randint(50000, (1, 16))
    return FirstOutput(model, ["input_features", "decoder_input_ids"], use_cache=False), inputs


def t5_small():
    model = hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    inputs = torch.randint(32000, (1, 128)), torch.randint(32000, (1, 32))
    return FirstOutput(model, ["input_ids", "decoder_input_ids"], use_cache=False), inputs


MODELS = {
    model.__name__: model for model in (bert_base, resnet50, dinov2_small, whisper_tiny, t5_small)
}


def build(name):
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, args = MODELS[name]()
    return model.eval(), args
