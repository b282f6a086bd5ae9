"""Where a Keras trial's losses and metrics need more than Keras does for them."""
