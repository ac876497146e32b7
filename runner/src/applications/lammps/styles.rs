//! The styles that relume knows to go on rightly from a restart file, when their command is given again.
//!
//! A family is the part of a style's name before its first `/`. Suffixes such as `/omp` make no difference.

use super::Refusal;
use super::script::Command;

const SUFFIXES: [&str; 7] = ["/omp", "/opt", "/gpu", "/intel", "/kk", "/kk/host", "/kk/device"];

/// They keep nothing from step to step, or restart files hold what they keep.
const FIX_FAMILIES: &str = "nve nvt npt nph nphug rigid qeq wall spring";
/// `widom` is left out: after a restart it makes no more insertions.
const FIXES: &str = "accelerate/cos adapt addforce addtorque atom/swap ave/atom ave/chunk ave/correlate ave/histo \
    ave/histo/weight ave/time aveforce balance bond/break bond/create bond/create/angle bond/swap box/relax \
    charge/regulation cmap deform deposit drag efield ehex enforce2d evaporate freeze gcmc gravity grem halt heat \
    indent langevin lineforce momentum move msst oneway planeforce press/berendsen print property/atom rattle \
    recenter restrain setforce shake srd store/force store/state temp/berendsen temp/csld temp/csvr temp/rescale \
    thermal/conductivity viscosity viscous";
/// What they report is a sum over the run so far, which begins again at zero.
const FIXES_WITH_TOTALS: &str = "bond/break bond/create bond/create/angle bond/swap charge/regulation evaporate \
    langevin msst thermal/conductivity viscosity";

const COMPUTE_FAMILIES: &str = "ackland adf aggregate angle angmom body bond centro centroid chunk cluster cna cnp \
    com contact coord damage dihedral dilatation dipole displace entropy erotate fabric fragment global group \
    gyration heat hexorder improper inertia ke momentum msd omega orientorder pair pe plasticity pressure property \
    rdf reduce rigid slice sna snad snap snav stress temp torque vacf vcm viscosity voronoi";

/// `eim` is left out: after a restart its pressure parts from that of an undisturbed run at once.
const PAIR_FAMILIES: &str = "adp agni airebo atm beck body bop born brownian buck buck6d colloid comb comb3 cosine \
    coul dpd drip e3b eam edip extep gauss gayberne gran granular gw hbond hybrid ilp kolmogorov lcbop lebedeva \
    lennard line list lj lj96 local meam mie mliap momb morse nb3b nm none pace peri polymorphic python quip reax reaxff \
    rebo resquared snap soft sw table tersoff tip4p tri ufm vashishta wf yukawa zbl zero";
/// Of those that `hybrid` may combine.
const PAIRS_WITH_OWN_STATE: &str = "kim srp tracker";

/// A family or style, a keyword, its value unless any but `no` will do, and what is then lost.
const OPTIONS_WITH_OWN_STATE: [(&str, &str, Option<&str>, &str); 13] = [
    ("ave", "ave", Some("running"), "the average so far"),
    ("ave", "ave", Some("window"), "the earlier averages"),
    ("ave", "overwrite", None, "the average so far"),
    ("wall", "wiggle", None, "the phase of the wall"),
    ("rigid", "infile", None, "the bodies' properties"),
    ("langevin", "gjf", None, "the last random forces"),
    ("rigid/nvt/small", "mol", None, "the number of bodies that the thermostat began with"),
    ("rigid/npt/small", "mol", None, "the number of bodies that the thermostat began with"),
    ("qeq", "file", None, "what was written to that file"),
    ("balance", "out", None, "what was written to that file"),
    ("chunk", "ids", Some("once"), "the chunks' first members"),
    ("msd", "average", Some("yes"), "the number of samples"),
    ("voronoi", "occupation", None, "the first tessellation"),
];

fn is_among(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known == name)
}

fn family(style: &str) -> &str {
    style.split('/').next().unwrap_or_default()
}

/// Of a `fix`, `compute` or `dump` command.
pub fn style(command: &Command) -> &str {
    let style = command.word(3);
    SUFFIXES.iter().find_map(|suffix| style.strip_suffix(suffix)).unwrap_or(style)
}

fn unknown(command: &Command, style: &str) -> Refusal {
    let problem =
        format!("relume does not know that a restart file holds all that `{} {style}` needs", command.name());
    command.refuse(problem, "Do without it")
}

/// For a `fix` or a `compute`.
pub fn check(command: &Command) -> Result<(), Refusal> {
    let style = style(command);
    let is_known = match command.name() {
        "fix" => is_among(FIXES, style) || (is_among(FIX_FAMILIES, family(style)) && style != "wall/piston"),
        _ => is_among(COMPUTE_FAMILIES, family(style)),
    };
    if is_known { Ok(()) } else { Err(unknown(command, style)) }
}

/// For a `fix` or a `compute` that is in effect while the job saves.
pub fn check_options(command: &Command) -> Result<(), Refusal> {
    for (owner, keyword, value, lost) in OPTIONS_WITH_OWN_STATE {
        let is_given =
            command.option(keyword).is_some_and(|given| value.map_or(given != "no", |value| value == given));
        if [style(command), family(style(command))].contains(&owner) && is_given {
            let option = [keyword].into_iter().chain(value).collect::<Vec<_>>().join(" ");
            let problem = format!("`{option}` needs {lost}, which no restart file holds");
            return Err(command.refuse(problem, &format!("Leave out `{option}`")));
        }
    }
    Ok(())
}

pub fn check_pair(command: &Command) -> Result<(), Refusal> {
    match command.words.iter().find(|word| is_among(PAIRS_WITH_OWN_STATE, word)) {
        Some(style) => Err(unknown(command, style)),
        None if is_among(PAIR_FAMILIES, family(command.word(1))) => Ok(()),
        None => Err(unknown(command, command.word(1))),
    }
}

pub fn reports_total(fix: &Command) -> bool {
    is_among(FIXES_WITH_TOTALS, style(fix))
}

/// How often a fix completes an average of several samples. No restart file holds one that is half done.
pub fn averaging_period(fix: &Command) -> Option<&str> {
    let has_one_sample = fix.word(5) == "1" && style(fix) != "ave/correlate";
    (family(style(fix)) == "ave" && !has_one_sample).then(|| fix.word(6))
}
