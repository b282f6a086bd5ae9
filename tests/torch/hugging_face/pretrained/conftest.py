import pytest

from tests.torch.hugging_face.pretrained.bases import save_bert, save_gpt


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    return save_gpt(tmp_path_factory.mktemp("gpt"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("bert"))
