use std::io::Write;

use jiff::Timestamp;
use relume_analytics::usage::table::Grouping;
use relume_collector::usage::site::{Cell, SiteUsage};
use relume_protocol::event::json_line;
use relume_protocol::text::Plain;

use super::events::parse_time;
use crate::narrate;
use crate::source::Source;
use crate::table::table;

const TABLE_ROWS: usize = 30;

/// Say who has used and wasted what on a site, or which nodes have had most faults
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relume usage --by job --since 7d\n  relume usage --csv > usage.csv")]
pub struct Args {
    /// A row for each user, job or node
    #[arg(long, value_name = "WHAT", default_value = "user")]
    by: Grouping,
    /// A duration before now, or a time, which is in UTC unless it has an offset
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_time)]
    since: Timestamp,
    /// The most rows [default: 30 in a table, and else all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    source: Source,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A spreadsheet would take text that begins as a formula does for one.
fn field(cell: Cell) -> String {
    match cell {
        Cell::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", Plain(text))
        }
        Cell::Text(text) => Plain(text).to_string(),
        Cell::Number(value) => value.map_or_else(String::new, |value| format!("{value:.6}")),
    }
}

fn write_csv(usage: &SiteUsage, out: &mut impl Write) -> anyhow::Result<()> {
    // With every text in quotes, no reader splits one at a semicolon.
    let mut csv = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    let columns = usage.columns();
    csv.write_record(columns.iter().map(|column| column.0))?;
    for row in &usage.rows {
        csv.write_record(columns.iter().map(|(_, _, cell)| field(cell(row))))?;
    }
    Ok(out.write_all(&csv.into_inner()?)?)
}

pub fn run(args: &Args, out: &mut impl Write) -> anyhow::Result<()> {
    let limit = args.limit.or((!args.csv && !args.json).then_some(TABLE_ROWS));
    let limit = limit.map_or_else(String::new, |limit| format!("&limit={limit}"));
    let usage: SiteUsage =
        args.source.site()?.get(&format!("usage?by={}&since={}{limit}", args.by, args.since))?;
    usage.gaps.iter().for_each(|gap| narrate::say(Plain(gap)));
    if args.json {
        return Ok(out.write_all(&json_line(&usage))?);
    } else if args.csv {
        return write_csv(&usage, out);
    }
    let (titles, rows) = usage.table();
    if !rows.is_empty() {
        let title = |title: &&str| title.to_uppercase().replace("GIB", "GiB").replace("KWH", "kWh");
        table(out, titles.iter().map(title), rows.into_iter())?;
        writeln!(out)?;
    }
    let since = usage.since.strftime("%Y-%m-%d %H:%M UTC");
    Ok(writeln!(
        out,
        "{} of {} {}s that were sampled since {since}.",
        usage.rows.len(),
        usage.count,
        usage.by
    )?)
}
