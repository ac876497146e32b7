//! `relume top`.

mod screen;

use std::io::IsTerminal;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use jiff::Timestamp;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use relume_analytics::processes::Wanted;
use relume_protocol::units::parse_interval;

use super::{explain, ps, status};
use crate::daemon::{self, Wrong};
use crate::source::{Reach, Source};
use screen::{News, Screen, View};

const PROCESS_ROWS: usize = 200;
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// Show jobs, findings, nodes and processes live, the most urgent first. Enter explains one
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relume top --config /etc/relume/relume.toml")]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// The time between updates
    #[arg(long, value_name = "D", default_value = "2s", value_parser = parse_interval)]
    interval: Duration,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if !std::io::stdout().is_terminal() {
        return Err(
            Wrong("`relume top` needs a terminal; `relume status` prints the same once".into()).into()
        );
    }
    let reach = args.source.reach()?;
    let screen = Screen::new(status::fetch(&reach)?);
    let stopping = daemon::signals()?;
    let result = show(&mut ratatui::try_init()?, screen, reach, args.interval, &stopping);
    ratatui::restore();
    result
}

fn fetch(reach: &Reach, view: &View) -> anyhow::Result<News> {
    Ok(match view {
        View::Status => News::Status(status::fetch(reach)?),
        View::Explanation(id) => {
            let mut text = Vec::new();
            explain::print(&explain::fetch(reach, id)?, &mut text)?;
            News::Explanation(String::from_utf8(text)?)
        }
        &View::Processes(by) => {
            let wanted = Wanted { by, limit: Some(PROCESS_ROWS), ..Wanted::default() };
            News::Processes(by, ps::fetch(&reach.clone().site()?, &wanted)?.rows)
        }
    })
}

fn show(
    terminal: &mut DefaultTerminal,
    mut screen: Screen,
    reach: Reach,
    interval: Duration,
    stopping: &Receiver<daemon::Told>,
) -> anyhow::Result<()> {
    // On a thread of its own, so that the keys work while a collector does not answer.
    let ((ask, asked), (tell, told)) = (channel(), channel());
    std::thread::spawn(move || {
        let mut view = View::default();
        loop {
            view = asked.recv_timeout(interval).unwrap_or(view);
            let news = fetch(&reach, &view);
            if tell.send(news.unwrap_or_else(|error| News::Failure(format!("{error:#}")))).is_err() {
                return;
            }
        }
    });
    let mut is_changed = true;
    while stopping.try_recv().is_err() && !screen.is_closed {
        for news in told.try_iter() {
            screen.hear(news);
            is_changed = true;
        }
        if is_changed {
            terminal.draw(|frame| screen.draw(frame, Timestamp::now()))?;
        }
        is_changed = event::poll(LOOK_EVERY)?;
        if is_changed && let Event::Key(key) = event::read()? {
            let before = screen.view();
            screen.press(key);
            if screen.view() != before {
                ask.send(screen.view())?;
            }
        }
    }
    Ok(())
}
