#!/bin/sh
# In this folder: sbatch long.sbatch
#SBATCH --time=1
#SBATCH --open-mode=append
exec relume run long.toml
