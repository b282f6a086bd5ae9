"""A Keras trial's model in this process, after the checks that come before its first hook."""

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.keras.trial_model import KerasTrialModel
from cerebro.training.frozen.sharing import Sharing
from tests.tables import layout_of


def begun(store, estimator, features=("features",), labels=("label",)):
    layout = layout_of(store, features, labels)
    sharing = Sharing(DataLoader(store, layout, ReadOptions()))
    model = KerasTrialModel(estimator, layout, 1, sharing)
    model.check_order(in_order=True)
    return model
