#!/bin/sh
# Makes water.tpr: a small box of water, from files that come with GROMACS.
set -e
cat > water.top << END
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
END
gmx -quiet solvate -cs spc216.gro -box 2 -o start.gro -p water.top
gmx -quiet grompp -f water.mdp -c start.gro -p water.top -o water.tpr
