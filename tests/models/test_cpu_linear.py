import pytest
import torch

from forge.models.device import use_onednn
from tests import plain, tiny
from tests.training.test_trainer import ALONE, expected_gradients, gradients


@pytest.mark.parametrize("shape", [(0,), (1,), (2, 7), (3, 50)])
@pytest.mark.parametrize("bias", [False, True])
def test_values_and_gradients_equal_float64(shape, bias):
    layer, inputs = torch.nn.Linear(300, 301, bias), torch.randn(*shape, 600)[..., ::2].requires_grad_()
    use_onednn(layer)
    tensors = (inputs, *layer.parameters())
    exact, cotangent = torch.nn.functional.linear(*(tensor.double() for tensor in tensors)), torch.randn(*shape, 301)
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs), exact.float())
    torch.testing.assert_close(outputs := layer(inputs), exact.float())
    found, expected = (torch.autograd.grad((one * cotangent).sum(), tensors) for one in (outputs, exact))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


def test_a_model_wide_enough_for_it_has_the_references_gradients(model_folder):
    folder = model_folder("llama", hidden_size=256, intermediate_size=512, vocab_size=512)
    found = gradients(ALONE, folder, tiny.groups(), "trainer.activation_checkpointing=true")
    plain.assert_same_tensors(found, expected_gradients(folder, tiny.groups()))
