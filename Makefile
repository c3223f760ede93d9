# The front door. `make help` lists the targets and the variables.

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup demo demo-eval review preprocess train eval report inspect pbrl improve study doctor images \
        test test-containers test-cluster test-install lint lint-containers bench gpu-check parity pins

OUT ?= outputs
EXP ?= range_wide
ENCODER ?= timm:resnet18.a1_in1k

BIN := .venv/bin
SAMPLE := packages/core/src/robostage/core/sample_data
# `exec`, so that a signal to make reaches the stage itself.
RUN := exec tools/run.sh

# $(call arg,NAME) is a variable as one shell word, whatever it holds. $(call flag,--flag,NAME) is absent if it is empty.
# Quotes keep the shell from expanding a leading ~, so `expanded` does.
expanded = $(if $(filter ~ ~/%,$(firstword $(value $(1)))),$(subst <start>~,$(value HOME),<start>$(value $(1))),$(value $(1)))
quoted = '$(subst ','\'',$(1))'
arg = $(call quoted,$(call expanded,$(1)))
flag = $(if $(value $(2)),$(1) $(call arg,$(2)))
# $(call folder_for,stage,NAME) is the folder under OUT/stage for the dataset that a variable names.
folder_for = $(call quoted,$(shell tools/output_folder.sh $(out)/$(1) $(call arg,$(2)) $(3)))

ifeq ($(strip $(value OUT)),)
$(error OUT is empty. Name a folder for the results, or unset it to use outputs)
endif

# What is made from the sample stays apart, so that it never meets a real run.
out := $(call arg,OUT)
sample_out := $(out)/sample
# Marks are kept here unless they lie beside their dataset, which a container sees read-only.
export ROBOSTAGE_LABELS := $(or $(value ROBOSTAGE_LABELS),$(call expanded,OUT)/labels)
using_sample = @echo "No $(1) was given, so this uses the bundled sample."

help: ## List the targets and the variables
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 } /^##/ { print substr($$0, 4) }' Makefile

setup: ## Install everything into .venv (PYTHON, TORCH_BACKEND). Other targets do this when they need to
	tools/setup.sh

demo: ## Run all three stages on the bundled sample, then evaluate and report
	@$(RUN) train python tools/demo_summary.py --project-root $(sample_out)
demo: preprocess train pbrl demo-eval report
$(foreach name,RLDS_DIR SVD_PATH DATA_ROOT PI05_BASE CONFIG STUDY DATASET_1 DATASET_2 EXPERT ROLLOUTS ARGS,$(eval demo: override $(name) :=))
demo: default_rlds :=
demo: project := $(sample_out)

demo-eval:
	@if [ "$$(tools/engine.sh)" != local ] || tools/renderer.sh; then \
	  $(RUN) train robostage train eval --project-root $(project) --only $(call arg,EXP) --tasks lift --speeds 0.75 1 1.5 --starts 4; \
	else echo "Leaving out the evaluation. With a renderer, run: make eval"; fi

review: ## Watch and mark a dataset's episodes, or a robot's trials, in a local page (DATA_ROOT, ROLLOUTS, PAIRS, PORT)
	$(if $(value DATA_ROOT)$(value ROLLOUTS),,$(call using_sample,DATA_ROOT))
	@$(RUN) train robostage review $(if $(value ROLLOUTS),$(call flag,--dataset,DATA_ROOT),--dataset $(data)) \
	  $(call flag,--rollouts,ROLLOUTS) $(call flag,--pairs,PAIRS) $(call flag,--port,PORT) $(ARGS)

default_rlds := $(wildcard raw_data/modified_libero_rlds)
own_rlds = $(value RLDS_DIR)$(default_rlds)
processes = $(or $(NUM_GPUS),$(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU 1:'),gpu,1))
launcher = $(if $(filter 1,$(processes)),robostage,torchrun --standalone --nproc-per-node $(processes) --no-python robostage)
preprocess_paths = $(strip $(if $(value RLDS_DIR),\
  --rlds-dir $(call arg,RLDS_DIR) --output-dir $(call folder_for,ctrl_world,RLDS_DIR),\
  $(if $(default_rlds),--rlds-dir $(default_rlds) --output-dir $(out)/ctrl_world/libero,\
  --rlds-dir $(SAMPLE)/demos --output-dir $(sample_out)/ctrl_world)))
vae = $(or $(call flag,--svd-path,SVD_PATH),$(if $(own_rlds),,--svd-path stand-in))

preprocess: ## Demonstrations to a Ctrl-World dataset (RLDS_DIR, SVD_PATH, NUM_GPUS)
	$(if $(value RLDS_DIR),,$(if $(default_rlds),@echo "No RLDS_DIR was given; using $(default_rlds).",$(call using_sample,RLDS_DIR)))
	@$(RUN) preprocess $(launcher) preprocess run $(preprocess_paths) $(vae) $(ARGS)

data = $(if $(value DATA_ROOT),$(call arg,DATA_ROOT),$(SAMPLE)/demos)
train_root = $(if $(value DATA_ROOT)$(own_file),$(out),$(sample_out))
config = $(if $(CONFIG),$(call arg,CONFIG),$(if $(value DATA_ROOT)$(value PI05_BASE),auto,pi05_tiny))
config_flag = $(or $(call flag,--study,STUDY),--train-config $(config))
# A config or study file may name its own dataset, and a study lists its own experiments.
own_file = $(value STUDY)$(filter %.toml,$(value CONFIG))
dataset_flag = $(if $(own_file),$(call flag,$(1),DATA_ROOT),$(1) $(data))
only = $(if $(and $(value STUDY),$(filter file,$(origin EXP))),,--only $(call arg,EXP))
project = $(if $(value DATA_ROOT)$(shell test -d $(out)/checkpoints -o -d $(out)/evaluations && echo real),$(out),$(sample_out))

train: ## Train a policy for each experiment (EXP, DATA_ROOT, PI05_BASE, CONFIG, STUDY, NUM_GPUS)
	$(if $(value DATA_ROOT)$(own_file),,$(call using_sample,DATA_ROOT))
	@$(RUN) train robostage train ablate $(only) $(config_flag) $(call dataset_flag,--data-root) \
	  --project-root $(train_root) --keep-wandb-env $(call flag,--pi05-base,PI05_BASE) $(call flag,--num-gpus,NUM_GPUS) $(ARGS)

trained_runs = $(only) --project-root $(project) \
  $(or $(call flag,--train-config,STUDY),$(call flag,--train-config,CONFIG)) $(if $(findstring $(sample_out),$(project)),--starts 5)

eval: ## Roll trained policies out in the simulator at each speed (EXP, CONFIG, STUDY), or one folder (POLICY)
	@$(RUN) train robostage train eval $(if $(value POLICY),--checkpoint $(call arg,POLICY) --project-root $(out),$(trained_runs)) $(ARGS)

report: ## One HTML page across all runs and evaluations, and a robot's marked trials (ROLLOUTS)
	@$(RUN) train robostage train report --project-root $(if $(value ROLLOUTS),$(out),$(project)) $(call flag,--trials,ROLLOUTS) $(ARGS)

inspect: ## Check a config's loader before paying for a run (CONFIG, DATA_ROOT)
	$(if $(value DATA_ROOT)$(own_file),,$(call using_sample,DATA_ROOT))
	@$(RUN) train robostage train inspect --config-name $(config) $(call dataset_flag,--repo-id) --project-root $(train_root) \
	  --inspect-sample --picture $(train_root)/inspect/$(if $(own_file),$(call name_of,CONFIG),$(config)).png $(ARGS)

own_pools = $(value DATASET_1)$(value DATASET_2)
pairs = $(if $(own_pools),$(call folder_for,pbrl,DATASET_1,$(1)),$(sample_out)/pbrl)
pools = $(strip $(if $(own_pools),$(call flag,--dataset-1,DATASET_1) $(call flag,--dataset-2,DATASET_2),\
  --dataset-1 $(SAMPLE)/demos --dataset-2 $(SAMPLE)/rollouts))

pbrl: ## Preference pairs and their report (DATASET_1, DATASET_2, EXPERT, ENCODER)
	$(if $(own_pools),,$(call using_sample,DATASET_1))
	@$(RUN) pbrl robostage pbrl build $(pools) $(call flag,--expert,EXPERT) \
	  --feature-extractor $(call arg,ENCODER) --output-dir $(pairs) $(ARGS)
	@$(RUN) pbrl robostage pbrl report --output-dir $(call pairs,2>/dev/null)

loop = $(if $(value POLICY),$(out)/improve,$(sample_out)/improve)
small_loop := --rounds 1 --tasks lift --record-starts 8 --rollout-steps 100 --pairs 500 --train-steps 100 \
  --starts 4 --selection-starts 2 --speed-starts 2

improve: ## Rounds in which a policy learns from its own rollouts (POLICY, ROUNDS, ROLLOUTS, DATA_ROOT, ENCODER, NUM_GPUS)
	$(if $(value POLICY),,$(call using_sample,POLICY))
	@exec tools/improve.sh $(loop) $(if $(value POLICY),--policy $(call arg,POLICY) --processes $(processes),$(small_loop)) \
	  $(call flag,--rounds,ROUNDS) $(call flag,--rollouts,ROLLOUTS) $(call flag,--data-root,DATA_ROOT) \
	  --encoder $(call arg,ENCODER) $(ARGS)

study: ## Record, train, evaluate and report the speed study. About two core-hours; it resumes
	@$(RUN) train python -m benchmarks.study --out $(out)/study $(ARGS)

doctor: ## Check GPUs, drivers, containers, the renderer, disk and access to models
	@$(RUN) train robostage doctor --project-root $(out) $(ARGS)

images: ## Build the three container images (BASE_IMAGE, TORCH_BACKEND, CA_BUNDLE)
	tools/image.sh preprocess train pbrl

test: ## Run the tests
	@tools/setup.sh --if-needed
	@tools/renderer.sh || echo "The tests that draw will be skipped."
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-containers: images ## Run each stage in its image, through Make and Compose
	@tools/setup.sh --if-needed
	$(BIN)/pytest -m containers tests/deployment $(ARGS)

test-cluster: ## Run the sbatch template under a Slurm of its own, and the DLRover launcher. Needs root and Slurm
	@tools/setup.sh --if-needed
	PATH="$$PATH:$$PWD/.tools/bin" $(BIN)/pytest -m cluster tests/deployment $(ARGS)

test-install: ## Install each stage alone, from wheels and from git, and run it
	@tools/setup.sh --if-needed
	PATH="$$PATH:$$PWD/.tools/bin" $(BIN)/pytest -m install tests/deployment $(ARGS)

lint: ## Check style and types; changes nothing
	@tools/setup.sh --if-needed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

compose = $(if $(shell docker compose version 2>/dev/null),docker compose,docker-compose)

lint-containers: ## Check the Dockerfile, the Compose files and the shell scripts. Needs npx, Compose and shellcheck
	npx --yes dockerfile-utils@0.16.3 lint docker/Dockerfile
	$(compose) -f compose.yaml config --quiet
	$(compose) -f compose.yaml -f compose.cpu.yaml config --quiet
	$(compose) -f compose.yaml -f compose.infiniband.yaml config --quiet
	shellcheck -x .ci/run docker/*.sh scripts/*.sh scripts/*.sbatch tools/*.sh

bench: ## Measure the documented figures beside their baselines (ONLY=pbrl,loader)
	@tools/setup.sh --if-needed
	$(BIN)/python -m benchmarks $(ONLY)

gpu-check: ## Test and time the GPU paths beside plain eager ones, into OUT/gpu-check.json. Needs no download
	@exec tools/gpu_check.sh --out $(out)/gpu-check.json $(ARGS)

parity: ## Compare full-size PI0.5 with lerobot's, in loss and actions. Needs 16 GB of memory
	@tools/setup.sh --if-needed
	$(BIN)/python -m benchmarks.train_full_size_parity $(ARGS)

pins: ## Resolve requirements/pins.txt again (ARGS=--upgrade)
	PATH="$$PATH:$$PWD/.tools/bin" uv pip compile --quiet --universal --python-version 3.12 --no-header --no-annotate \
	  $(foreach package,$(notdir $(wildcard packages/*)),--no-emit-package $(if $(findstring robostage,$(package)),,robostage-)$(package)) \
	  requirements/dev.in --override requirements/overrides.txt -o requirements/pins.txt $(ARGS)

##
## With no dataset named, a stage runs on the bundled sample and writes under OUT/sample.
##   OUT=outputs                     where results go
##   EXP=range_wide                  an experiment, or several with commas between
##   ARGS='--flag value'             more flags for the command
##   RUNTIME=auto|docker|podman|local   auto uses a container when an engine answers
