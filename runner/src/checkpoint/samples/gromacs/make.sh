#!/bin/sh
# Has GROMACS write the state.cpt beside this file. Run it in an empty folder.
set -e
printf '#include "oplsaa.ff/%s.itp"\n' forcefield spce > topol.top
printf '[ system ]\nwater\n[ molecules ]\n' >> topol.top
printf 'nsteps = 200\ncoulombtype = reaction-field\nrcoulomb = 0.4\nrvdw = 0.4\n' > grompp.mdp
gmx solvate -cs spc216.gro -box 1.0 -maxsol 4 -o conf.gro -p topol.top
gmx grompp
gmx mdrun -nt 1
