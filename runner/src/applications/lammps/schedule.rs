//! When relume saves a run that has no `restart` command of its own.
//!
//! LAMMPS asks a variable for the step of each next save. The gap is a quarter of the steps that the run has taken,
//! up to ten minutes' worth. So a run of two seconds is saved, a week's run is saved seldom, and for its first forty
//! minutes a run is saved at the same steps on any machine.

use super::run::Run;

const MOST_SECONDS: u64 = 600;
/// However slow the steps are, a save costs no more than a few of them.
const SLOW_GAP_STEPS: u64 = 100;
/// Where the pace cannot be measured, a run is saved at least this often.
const LEAST_SAVES: u64 = 200;

/// What limits the steps at which a run may be saved.
pub struct Demands {
    /// The periods of averages, of which a step must be a multiple.
    pub averages: Vec<u64>,
    /// A save builds the neighbour lists. At multiples of this that happens anyway, so no bit of the result changes.
    pub neighbours: Option<u64>,
    /// Saving this run matters more than that.
    pub must_save: bool,
    pub steps_before: u64,
}

#[derive(Debug, PartialEq)]
pub struct Schedule {
    /// Saves are at multiples of this.
    unit: u64,
    /// They are counted from step 0, and not from the run's first.
    is_absolute: bool,
    least_gap: u64,
    /// `None` if it is found from the run's pace.
    most_gap: Option<u64>,
    /// No save is nearer to the end, so that what the script reads after the run is computed again.
    margin: u64,
    /// LAMMPS asks anew before each piece of the run, and must get the same answer.
    is_in_pieces: bool,
}

fn least_common_multiple(a: u64, b: u64) -> u64 {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

impl Schedule {
    /// `None` if no step of the run will do.
    pub fn new(run: &Run, demands: &Demands) -> Option<Self> {
        let length = run.length.unwrap_or(u64::MAX);
        let is_absolute = !demands.averages.is_empty();
        let fits =
            |period: &u64| !is_absolute || run.first.is_some_and(|first| first.is_multiple_of(*period));
        let piece = run.every.as_ref().map(|(period, _)| *period);
        let needed = demands.averages.iter().copied().chain(piece).fold(1, least_common_multiple);
        if needed > length / 2 || !piece.iter().all(fits) {
            return None;
        }
        let unit = match demands.neighbours.filter(fits).map(|period| least_common_multiple(needed, period)) {
            Some(unit) if unit < length && (unit <= length / 2 || !demands.must_save) => unit,
            Some(_) if !demands.must_save && length <= SLOW_GAP_STEPS => return None,
            _ => needed,
        };
        let least_gap = (length.max(demands.steps_before) / 8).min(SLOW_GAP_STEPS);
        // Without a setup LAMMPS does not prepare the compute of the clock, and each piece sets the clock back.
        let has_no_pace = run.skips_setup || piece.is_some();
        Some(Self {
            unit,
            is_absolute,
            least_gap: least_gap.min(length / 2).max(unit),
            most_gap: has_no_pace.then(|| (run.length.unwrap_or(1 << 30) / LEAST_SAVES).max(SLOW_GAP_STEPS)),
            margin: demands.averages.iter().copied().max().unwrap_or(1),
            is_in_pieces: piece.is_some(),
        })
    }

    /// The commands before a run that goes from step `first` to `last`, which are formulas.
    pub fn start(&self, first: &str, last: &str, files: &[String; 2]) -> Vec<String> {
        let Self { unit, least_gap, margin, .. } = self;
        let lesser = |a: &str, b: &str| format!("({a}<{b})*{a}+({a}>={b})*{b}");
        let greater = |a: &str, b: &str| format!("({a}>{b})*{a}+({a}<={b})*{b}");
        let mut commands = Vec::new();
        let most = self.most_gap.map_or_else(
            || {
                // Each rank has its own clock, and all must name the same step.
                commands.push("variable relume_clock atom cpu".to_owned());
                commands.push("compute relume_clock all reduce max v_relume_clock".to_owned());
                format!("{SLOW_GAP_STEPS}+{MOST_SECONDS}*elapsed/(abs(c_relume_clock)+1e-6)")
            },
            |gap| gap.to_string(),
        );
        let origin = if self.is_absolute { "0" } else { first };
        let ahead = if self.is_in_pieces { "v_relume_grid" } else { "v_relume_gap" };
        let formulas = [
            ("most", most),
            ("quarter", "floor((step-$(step))/4)".to_owned()),
            ("wanted", lesser("v_relume_quarter", "v_relume_most")),
            ("gap", greater("v_relume_wanted", &least_gap.to_string())),
            // LAMMPS sorts atoms every 1000 steps and when it starts, so a run goes on exactly from round steps.
            ("grid", format!("{unit}*10^floor(log(v_relume_gap/{unit})+1e-9)")),
            ("due", format!("{origin}+floor((step-{origin}+{ahead})/v_relume_grid)*v_relume_grid")),
            ("save", format!("v_relume_due+(v_relume_due>{last}-{margin})*{}", margin + 1)),
        ];
        commands.extend(formulas.map(|(name, formula)| format!("variable relume_{name} equal {formula}")));
        commands.push(format!("restart v_relume_save {}", files.join(" ")));
        commands
    }

    /// The commands after the run.
    pub fn stop(&self) -> Vec<String> {
        let clock = self.most_gap.is_none().then_some("uncompute relume_clock");
        ["restart 0"].into_iter().chain(clock).map(String::from).collect()
    }
}
