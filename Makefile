VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
IS_JETSON := $(wildcard /etc/nv_tegra_release)
# JetPack's packages belong to its own Python. Elsewhere, the newest that all our libraries support.
PYTHON ?= $(if $(IS_JETSON),/usr/bin/python3,$(shell command -v python$(shell cat .python-version) || echo python3))
# The two ONNX Runtimes share a directory, so removing either breaks the other.
ONLY_GPU_RUNTIME := $(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu \
	&& $(PIP) 'onnxruntime-gpu[cuda,cudnn]'
KEEP_GPU_RUNTIME := if ls -d $(VENV)/lib/*/site-packages/onnxruntime_gpu-* >/dev/null 2>&1; \
	then $(ONLY_GPU_RUNTIME); fi

.PHONY: demo docs test test-oldest lint install install-gpu install-jetson gpu-check bench models \
	bundle-swift bundle-swift-large bundle-swift-open

# Count a rendered field; or with SOURCE=path, your own photos or video.
ifdef SOURCE
demo: $(VENV)/runtime.stamp
	$(BIN)/tassel-detect "$$SOURCE" -o runs/demo
else
demo: $(VENV)/render.stamp
	$(BIN)/python -m tassel_export.demo
endif

test: lint $(VENV)/bindings $(VENV)/mediamtx
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The runtime and tassel-fly, on what JetPack 6 has.
OLDEST := $(VENV)/oldest
test-oldest: $(VENV)/mediamtx $(OLDEST)/bindings
	PYENV_VERSION=3.10 python3.10 -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --editable '.[field,fly,plots]' pytest hypothesis \
		'numpy==1.26.*' 'opencv-python-headless==4.8.*'
	PATH=$(abspath $(VENV))/mediamtx/bin:$$PATH $(OLDEST)/bin/pytest \
		$(addprefix tests/,backends benchmarks cli datasets detector evaluation flight geometry inference io \
			media model test_installing.py::test_install_jetson_does_not_shadow_system_packages)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.stamp
	$(BIN)/python docs/generate_reference.py

install: $(VENV)/runtime.stamp

# On x86 with an NVIDIA GPU. TENSORRT=tensorrt adds full TensorRT to TensorRT-RTX.
install-gpu: | $(BIN)/python
	$(PIP) --editable '.[gpu]' $(if $(TENSORRT),'$(TENSORRT)')
	$(ONLY_GPU_RUNTIME)
	touch $(VENV)/runtime.stamp

install-jetson:
	$(PYTHON) -m venv --system-site-packages $(VENV)
	$(BIN)/python docker/install_jetson.py
	touch $(VENV)/runtime.stamp

# After either of those: build, check and time each precision on this GPU.
gpu-check: $(VENV)/runtime.stamp
	$(BIN)/python -c 'import cuda.bindings' 2>/dev/null || $(MAKE) $(if $(IS_JETSON),install-jetson,install-gpu)
	$(BIN)/python benchmarks/gpu_check.py runs/gpu-check

# Speed and accuracy beside Ultralytics and SAHI, on a quiet machine. DATA holds uav-tassels/,
# no-tassels/ and wheat-heads/. The first run trains the peers, which takes about an hour.
DATA ?= ../shared/data
PEERS := runs/peers
AS_PEER := YOLO_OFFLINE=true YOLO_AUTOINSTALL=false YOLO_CONFIG_DIR=$(abspath $(PEERS)) $(PEERS)/venv/bin
BEST := yolov8n/weights/best.pt
bench: $(VENV)/dev.stamp $(PEERS)/uav-tassels/$(BEST) $(PEERS)/wheat-heads/$(BEST) runs/wheat/swift-int8.onnx
	$(BIN)/python benchmarks/speed.py $(DATA)
	$(BIN)/python benchmarks/accuracy.py $(DATA) runs/wheat/swift-int8.onnx benchmarks/accuracy-against-fps.png
	$(BIN)/python benchmarks/command_scaling.py $(DATA)

# Ultralytics exports to OpenVINO through torch.jit.trace, which torch 2.16 lacks.
$(PEERS)/venv/bin/yolo:
	$(PYTHON) -m venv $(PEERS)/venv
	$(PEERS)/venv/bin/pip install --quiet 'torch<2.16' ultralytics sahi \
		onnx onnxslim onnxruntime openvino nncf
	$(AS_PEER)/yolo settings sync=False

$(PEERS)/uav-tassels/$(BEST): | $(PEERS)/venv/bin/yolo
	$(AS_PEER)/python benchmarks/peers/train.py $(DATA)/uav-tassels $(PEERS)/uav-tassels 256 500

$(PEERS)/wheat-heads/$(BEST): | $(PEERS)/venv/bin/yolo
	$(AS_PEER)/python benchmarks/peers/train.py $(DATA)/wheat-heads $(PEERS)/wheat-heads 384 80

runs/wheat/swift-int8.onnx: | $(VENV)/dev.stamp
	$(BIN)/tassel-train $(DATA)/wheat-heads -o runs/wheat --batch 32 --crops 240000
	$(BIN)/tassel-export runs/wheat/swift.safetensors --int8

# The recipes of the bundled models. They fit two CPU cores, and an interrupted stage resumes.
MODELS := runs/models
TRAIN := $(BIN)/tassel-train --renders 2000 --cache $(MODELS)/cache
GENERAL := $(TRAIN) --preset general
PHOTOS := $(DATA)/uav-tassels --backgrounds $(DATA)/no-tassels/train
# Waypoint 14 is left out: it shows a verge, as no-tassels/val does. Of the strip field, every
# second photo is used.
UNLABELLED := $(filter-out %/w14.jpg,$(sort $(wildcard $(DATA)/uav-tassels/unlabelled/*/*.jpg))) \
	$(foreach n,003 027 049 069 089 112 206 229 276 337,$(DATA)/strip-field/unlabelled/frame000$(n).jpg)
BACKBONE := $(MODELS)/dinov2-small/model.safetensors
TEACHERS := $(MODELS)/swift-1/swift.safetensors $(MODELS)/teacher/dinov2.safetensors
DISTIL := $(GENERAL) $(PHOTOS) $(addprefix --unlabelled ,$(UNLABELLED)) \
	$(addprefix --teacher ,$(TEACHERS))
# The first release's boxes fit uav-tassels best.
THIRD_TEACHER := --teacher $(MODELS)/swift-0/swift.safetensors
LARGE := --arch swift-large --crop-px 256 --batch 16

# $(call bundle,CHECKPOINT,NAME) exports a checkpoint, and copies it and its exports into the package.
bundle = cp $(1) $(MODELS)/$(2).safetensors && cp $(basename $(1)).samples.npz $(MODELS)/$(2).samples.npz \
	&& $(BIN)/tassel-export $(MODELS)/$(2).safetensors --fp16 --int8 \
	&& cp $(addprefix $(MODELS)/$(2),.safetensors -fp16.onnx -int8.onnx -int8-tensorrt.onnx) tassel_edge/models

models: bundle-swift bundle-swift-large bundle-swift-open $(MODELS)/ralsd/ralsd-yolo.safetensors
	cp $(MODELS)/ralsd/ralsd-yolo.safetensors tassel_edge/models

bundle-swift: $(MODELS)/swift-4/swift.safetensors
	$(call bundle,$<,swift)

bundle-swift-large: $(MODELS)/large-1/swift-large.safetensors
	$(call bundle,$<,swift-large)

bundle-swift-open: $(MODELS)/open-2/swift.safetensors
	$(call bundle,$<,swift-open)

$(MODELS)/ralsd/ralsd-yolo.safetensors: | $(VENV)/dev.stamp
	$(BIN)/tassel-train $(PHOTOS) -o $(@D) --arch ralsd-yolo

$(BACKBONE): | $(VENV)/dev.stamp
	$(BIN)/hf download facebook/dinov2-small model.safetensors --local-dir $(@D) \
		--revision ed25f3a31f01632728cabb09d1542f84ab7b0056

$(MODELS)/teacher/dinov2.safetensors: | $(BACKBONE)
	$(TRAIN) $(PHOTOS) -o $(@D) --arch dinov2 --backbone $(BACKBONE)

# The first release's weights, whose own recipe is in that commit's Makefile.
$(MODELS)/swift-0/swift.safetensors:
	mkdir -p $(@D) && git show d861e55:tassel_edge/models/swift.safetensors > $@

$(MODELS)/swift-1/swift.safetensors: $(MODELS)/swift-0/swift.safetensors | $(VENV)/dev.stamp
	$(GENERAL) $(PHOTOS) -o $(@D) --from $< --crops 170000

$(MODELS)/swift-2/swift.safetensors: $(TEACHERS)
	$(DISTIL) -o $(@D) --from $< --seed 2 --crops 400000

$(MODELS)/swift-3/swift.safetensors: $(MODELS)/swift-2/swift.safetensors
	$(DISTIL) $(THIRD_TEACHER) -o $(@D) --from $< --seed 3 --crops 140000 --learning-rate 0.0015

$(MODELS)/swift-4/swift.safetensors: $(MODELS)/swift-3/swift.safetensors
	$(DISTIL) $(THIRD_TEACHER) -o $(@D) --from $< --seed 6 --crops 45000 --learning-rate 0.0006

$(MODELS)/large-1/swift-large.safetensors: $(MODELS)/swift-2/swift.safetensors
	$(DISTIL) $(THIRD_TEACHER) -o $(@D) --from $< --seed 4 --crops 36000 --learning-rate 0.0015 $(LARGE)

$(MODELS)/open-1/swift.safetensors: | $(VENV)/dev.stamp
	$(GENERAL) -o $(@D) --crops 250000 --learning-rate 0.008 --empty-ground-weight 1

$(MODELS)/open-2/swift.safetensors: $(MODELS)/open-1/swift.safetensors
	$(GENERAL) -o $(@D) --from $< --seed 1 --crops 130000 --empty-ground-weight 2

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/runtime.stamp: pyproject.toml | $(BIN)/python
	$(if $(IS_JETSON),$(MAKE) install-jetson,$(PIP) --editable . && $(KEEP_GPU_RUNTIME))
	touch $@

# numba alone, and not the render extra, whose install would replace a Jetson's own packages.
$(VENV)/render.stamp: $(VENV)/runtime.stamp
	$(PIP) numba
	touch $@

$(VENV)/dev.stamp: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[train,field,fly,cluster,gpu,dev]'
	$(KEEP_GPU_RUNTIME)
	touch $@ $(VENV)/runtime.stamp $(VENV)/render.stamp

# The RTSP server of tests/flight, which takes one on the PATH too, and skips without either.
$(VENV)/mediamtx: | $(BIN)/python
	-command -v micromamba >/dev/null && micromamba create --quiet --yes --prefix $(abspath $@) \
		--channel conda-forge mediamtx

# Other releases' bindings, for tests/backends/test_real_bindings.py, which skips any that is unavailable.
FETCH = -$(PIP) --no-deps --no-compile --only-binary :all: --target $@/
$(VENV)/bindings: | $(BIN)/python
	mkdir -p $@
	$(FETCH)tensorrt-11.4 'tensorrt-cu13-bindings==11.4.*'
	$(FETCH)cuda-12.9 'cuda-bindings==12.9.*'
	$(FETCH)cuda-13.5 'cuda-bindings==13.5.*'
	-tag=$$($(BIN)/python -c 'import sys; print("py%d%d*" % sys.version_info[:2])') \
		&& command -v micromamba >/dev/null && micromamba create --quiet --yes --no-deps \
		--prefix $(abspath $@)/pycuda --channel conda-forge \
		"pycuda=2025.1.2=$$tag" "libboost-python=1.88=$$tag" libboost=1.88 libstdcxx

# TensorRT 10, which JetPack has, has no bindings for Python 3.14.
$(OLDEST)/bindings: PIP += --python-version 3.10
$(OLDEST)/bindings: | $(BIN)/python
	mkdir -p $@
	$(FETCH)tensorrt-10.3 'tensorrt-cu12-bindings==10.3.0'
	$(FETCH)tensorrt-10.16 'tensorrt-cu13-bindings==10.16.*'
	$(FETCH)cuda-12.9 'cuda-bindings==12.9.*' cuda-pathfinder
