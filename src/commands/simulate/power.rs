use std::io::Write;
use std::time::Duration;

use relume_lab::traces::power::{Setup, compare};
use relume_protocol::event::json_line;
use relume_protocol::power::{Budget, energy, parse_watts, watts};
use relume_protocol::units::{seconds, span};

use super::traces::{Jobs, parse_cost};
use crate::daemon::Wrong;
use crate::table::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    jobs: Jobs,
    /// What the machine may draw, as in 40kW
    #[arg(long, value_name = "WATTS", value_parser = parse_watts, required_unless_present = "hours")]
    budget: Option<f64>,
    /// Another budget for some hours of each day, in UTC, as in 8-18=25kW. Repeat it for more
    #[arg(long, value_name = "FROM-TO=WATTS", value_parser = parse_hours)]
    hours: Vec<(String, f64)>,
    /// What one processor draws while it is idle
    #[arg(long, value_name = "WATTS", default_value = "3", value_parser = parse_watts)]
    idle_watts: f64,
    /// And while it is busy
    #[arg(long, value_name = "WATTS", default_value = "10", value_parser = parse_watts)]
    full_watts: f64,
    /// How long a save takes, and a resume
    #[arg(long, value_name = "D", default_value = "1m", value_parser = parse_cost)]
    checkpoint_cost: Duration,
}

fn parse_hours(text: &str) -> Result<(String, f64), String> {
    let (span, budget) = text.split_once('=').ok_or("give hours and a power, as in 8-18=25kW")?;
    Ok((span.into(), parse_watts(budget)?))
}

impl Args {
    pub fn run(&self, json: bool, out: &mut impl Write) -> anyhow::Result<()> {
        let Self { idle_watts, full_watts, .. } = *self;
        anyhow::ensure!(full_watts > idle_watts, Wrong("--full-watts must be above --idle-watts".into()));
        let budget = Budget::new(self.budget, &self.hours, jiff::tz::TimeZone::UTC).map_err(Wrong)?;
        let (workload, words) = self.jobs.load()?;
        let setup = Setup {
            budget: &budget,
            idle_watts,
            full_watts,
            checkpoint_cost_s: self.checkpoint_cost.as_secs_f64(),
        };
        let [idle, full] = [idle_watts, full_watts].map(|each| watts(each * f64::from(workload.processors)));
        let too_large = setup.too_large(&workload);
        anyhow::ensure!(
            too_large < workload.jobs(),
            Wrong(format!("no job fits into that budget; the idle machine draws {idle}"))
        );
        let scores = compare(&workload, &setup);
        if json {
            let jobs = workload.jobs() - too_large;
            return Ok(out.write_all(&json_line(
                &serde_json::json!({"jobs": jobs, "too_large": too_large, "policies": scores}),
            ))?);
        }
        writeln!(out, "{words}\nThe machine draws from {idle} to {full}.")?;
        if too_large > 0 {
            writeln!(
                out,
                "No hour has room for {too_large} of these jobs, so only the others are replayed."
            )?;
        }
        writeln!(out)?;
        let rows = scores.iter().map(|it| {
            let share = format!("{:.1}%", 100.0 * it.over_budget_share);
            [
                it.name.into(),
                share,
                energy(it.over_budget_joules),
                span(seconds(it.mean_turnaround_s)),
                it.preemptions.to_string(),
            ]
        });
        Ok(table(
            out,
            ["POLICY", "TIME OVER BUDGET", "ENERGY OVER BUDGET", "MEAN TURNAROUND", "PREEMPTIONS"],
            rows,
        )?)
    }
}
