PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLD_VENV ?= .venv-petastorm
TORCH_ENV ?= .tools/torch
OLDEST_ENV ?= .tools/oldest
BENCH_VENV ?= .venv-bench
FAULTS ?= 1000
SEED ?= 0
GPU ?= 0
UNIT := --ignore tests/integration --ignore tests/petastorm --ignore tests/torch

.PHONY: demo test test-integration test-services test-slow test-petastorm test-torch test-torch-core test-torch-parts test-oldest test-gpu faults lint docs install tools bench

demo: install
	$(BIN)/python examples/digits.py

test: install
	$(BIN)/python -m pytest $(UNIT) -m 'not slow' --numprocesses 2 --dist loadfile

# Two at a time, since much of each waits on one core, for an install, an import or a JVM.
test-integration: install
	$(MAKE) --jobs 2 --keep-going --output-sync=target tools $(OLD_VENV)/installed $(TORCH_ENV)/installed $(OLDEST_ENV)/installed
	$(MAKE) --jobs 2 --keep-going --output-sync=target test-services test-slow test-torch test-oldest test-petastorm

test-services: install tools $(OLD_VENV)/installed
	CEREBRO_TEST_OLD_VENV=$(abspath $(OLD_VENV)) $(BIN)/python -m pytest tests/integration

test-slow: install
	$(BIN)/python -m pytest $(UNIT) -m slow

test-petastorm: $(OLD_VENV)/installed
	CEREBRO_TEST_READER=petastorm $(OLD_VENV)/bin/python -m pytest tests/data/test_readers.py tests/petastorm

# Spark's Python loads the system's C++ library first, and that is too old for conda-forge's torch.
TORCH_PYTEST := PYTHONPATH=$(CURDIR) CEREBRO_TEST_FRAMEWORK=torch \
	LD_PRELOAD=$(abspath $(TORCH_ENV))/lib/libstdc++.so.6 $(TORCH_ENV)/bin/python -m pytest
TORCH_PARTS := tests/torch/fused tests/torch/hugging_face tests/frameworks

# In two halves, so that `test-integration` keeps both cores busy to its end.
test-torch: test-torch-core test-torch-parts

test-torch-core: $(TORCH_ENV)/installed
	$(TORCH_PYTEST) tests/torch $(addprefix --ignore=,$(TORCH_PARTS))

test-torch-parts: $(TORCH_ENV)/installed
	$(TORCH_PYTEST) $(TORCH_PARTS)

# In the active Python, since a machine with a GPU has its own build of PyTorch.
test-gpu:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH CEREBRO_TEST_FRAMEWORK=torch CEREBRO_TEST_GPU=$(GPU) \
		$(PYTHON) -m pytest tests/frameworks tests/torch/gpu/test_on_the_card.py

# The lowest versions that pyproject.toml allows. Petastorm's environment has those of Keras and JAX.
test-oldest: $(OLDEST_ENV)/installed $(OLD_VENV)/installed
	PYTHONPATH=$(CURDIR) CEREBRO_TEST_FRAMEWORK=torch LD_PRELOAD=$(abspath $(OLDEST_ENV))/lib/libstdc++.so.6 \
		$(OLDEST_ENV)/bin/python -m pytest tests/frameworks tests/torch/test_exactness.py \
		tests/torch/test_settings.py tests/torch/test_export.py tests/jobs tests/tracking/test_tensorboard.py \
		tests/scheduling/test_policies.py tests/data/tensors tests/torch/fused/test_leaving_a_group.py
	$(OLD_VENV)/bin/python -m pytest tests/keras/test_trainer.py tests/keras/sharing/test_graph_key.py
	KERAS_BACKEND=jax PJRT_NPROC=1 $(OLD_VENV)/bin/python -m pytest tests/keras/on_jax.py \
		-k 'hopping_equals_fit or custom_step or alike_trials'

faults: install tools
	$(BIN)/python -m tests.campaign.campaign --faults $(FAULTS) --seed $(SEED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo 'Installing Cerebro and its libraries. This takes some minutes, once.'
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[all,dev]'
	touch $@

# OpenCV is for the test in which Petastorm itself encodes images.
$(OLD_VENV)/installed: pyproject.toml constraints-petastorm.txt
	$(PYTHON) -m venv $(OLD_VENV)
	$(OLD_VENV)/bin/python -m pip install --quiet --constraint constraints-petastorm.txt \
		--editable '.[petastorm,spark,jax]' hypothesis opencv-python-headless pytest pytest-timeout spark-nlp
	touch $@

# PyPI's torch is the CUDA build, of several gigabytes. Keras and TensorFlow are left out, which
# proves that a PyTorch search imports neither.
$(TORCH_ENV)/installed: pyproject.toml constraints.txt
	rm -rf $(TORCH_ENV)
	micromamba create --quiet --yes --prefix $(abspath $(TORCH_ENV)) --channel conda-forge \
		python=3.11 pip pytorch-cpu=2.13 'torchvision=0.28=cpu*'
	$(TORCH_ENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		bitsandbytes 'dask[dataframe,distributed]' datasets fastapi httpx hypothesis mlflow peft pyspark \
		pytest pytest-timeout scikit-learn timm torchmetrics transformers trl uvicorn \
		$$($(TORCH_ENV)/bin/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
			print(*project["dependencies"])')
	touch $@

$(OLDEST_ENV)/installed: pyproject.toml
	rm -rf $(OLDEST_ENV)
	micromamba create --quiet --yes --prefix $(abspath $(OLDEST_ENV)) --channel conda-forge \
		python=3.11 pip pytorch-cpu=2.8
	$(OLDEST_ENV)/bin/python -m pip install --quiet httpx hypothesis pytest pytest-timeout torchmetrics \
		$$($(OLDEST_ENV)/bin/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
			wanted = sum(map(project["optional-dependencies"].get, ["dask", "mlflow", "plots", "server"]), project["dependencies"]); \
			print(*(each.replace(">=", "==") for each in wanted))')
	touch $@

tools: .tools/spark-client/fetched .tools/hadoop/fetched .tools/spark-nlp/fetched .tools/minio/bin/minio .tools/axe/fetched \
	.tools/delta/fetched .tools/rclone/bin/rclone .tools/azure/fetched .tools/gcs/fake-gcs-server

.tools/spark-client/fetched: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) \
		pyspark-client==$$($(BIN)/python -c 'import pyspark; print(pyspark.__version__)')
	touch $@

.tools/azure/fetched:
	npm install --silent --no-package-lock --prefix $(abspath $(@D)) azurite@3
	touch $@

.tools/gcs/fake-gcs-server:
	GOBIN=$(abspath $(@D)) go install github.com/fsouza/fake-gcs-server@v1.56.1

.tools/rclone/bin/rclone:
	micromamba create --quiet --yes --prefix $(abspath .tools/rclone) --channel conda-forge rclone

.tools/axe/fetched:
	npm install --silent --no-package-lock --prefix $(abspath $(@D)) axe-core@4
	touch $@

.tools/%/fetched: tests/integration/%-pom.xml
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory=$(abspath $(@D))
	touch $@

.tools/minio/bin/minio:
	micromamba create --quiet --yes --prefix $(abspath .tools/minio) --channel conda-forge minio-server

bench: $(BENCH_VENV)/installed $(TORCH_ENV)/peers .tools/minio/bin/minio
	for name in searches fine_tuning folds passes breakdown hops transform calls scheduler growth listing data_parallel preparing csv_files streaming worker_memory limits coverage; do \
		$(BENCH_VENV)/bin/python -m benchmarks.$$name || exit; \
	done
	for run in 'searches --framework torch' 'fine_tuning --framework torch' \
		'fine_tuning --framework torch --resnet' 'calls --framework torch' fine_tuning.lora slow_link \
		$(if $(LCBENCH),'quality lcbench $(LCBENCH)' 'quality.fusing $(LCBENCH)') \
		'quality networks' 'quality lora' $(if $(TASKSET),'quality taskset $(TASKSET)') \
		$(if $(WINE),'quality.ensembles $(WINE)') \
		$(if $(BANKING77),'text T $(BANKING77)' 'text T-16 $(BANKING77)') $(if $(GSM8K),'text G $(GSM8K)'); do \
		PYTHONPATH=$(CURDIR):$(abspath $(TORCH_ENV))/peers LD_PRELOAD=$(abspath $(TORCH_ENV))/lib/libstdc++.so.6 \
			$(TORCH_ENV)/bin/python -m benchmarks.$$run || exit; \
	done

# The peers stay out of the tests' environment.
$(TORCH_ENV)/peers: $(TORCH_ENV)/installed
	rm -rf $@
	$(TORCH_ENV)/bin/python -m pip install --quiet --target $@ --no-deps ray==2.61.0 tensorboardX \
		dill onnxruntime sortedcontainers syne-tune==0.16.0 xgboost-cpu
	$(TORCH_ENV)/bin/python -m pip install --quiet --target $@ --upgrade click jsonschema msgpack requests

# The peers are installed only here.
$(BENCH_VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[keras,spark,plots,server,delta]' duckdb httpx playwright polars 'ray[tune]==2.61.0'
	touch $@
