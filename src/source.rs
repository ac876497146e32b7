//! How a command finds its collector.

use std::path::PathBuf;

use anyhow::Context;
use relume_protocol::config::Config;

use crate::client::{Client, Missing};
use crate::daemon::Wrong;
use crate::local_jobs;
use crate::running_up::RunningUp;

/// Where no site is named, a command looks at this user's own jobs: local ones, and those of their `relume up`.
#[derive(clap::Args)]
pub struct Source {
    /// Ask the collector that these settings name [default: RELUME_CONFIG, else your `relume up` if it runs]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Ask the collector at this address; for https, RELUME_CA_FILE may name its authority [default: RELUME_URL]
    #[arg(long)]
    url: Option<String>,
    /// A file with your token [default: RELUME_TOKEN, else the settings' token_file, else ~/.config/relume/token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

/// A collector, and whether the user has named it.
#[derive(Clone)]
pub struct Reach {
    pub client: Option<Client>,
    pub is_named: bool,
}

impl Source {
    pub fn reach(&self) -> anyhow::Result<Reach> {
        let has_flag = self.config.is_some() || self.url.is_some();
        let variable = |name| std::env::var(name).ok().filter(|value| !has_flag && !value.is_empty());
        let config = self.config.clone().or_else(|| variable("RELUME_CONFIG").map(PathBuf::from));
        let (config, url) = (
            config.as_deref().map(Config::load).transpose()?,
            self.url.clone().or_else(|| variable("RELUME_URL")),
        );
        let is_named = config.is_some() || url.is_some();
        let up = if is_named { None } else { RunningUp::find() };
        let own_token =
            up.as_ref().filter(|_| std::env::var_os("RELUME_TOKEN").is_none()).map(|up| &up.token_file);
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| Wrong(format!("cannot read the token {path:?}")))
        };
        let url = url.or(up.as_ref().map(|up| up.address.to_string()));
        let connect = || {
            Client::new(
                url.as_deref(),
                config.as_ref(),
                self.token_file.as_ref().or(own_token).map(read).transpose()?,
            )
        };
        Ok(Reach { client: (is_named || up.is_some()).then(connect).transpose()?, is_named })
    }

    pub fn site(&self) -> anyhow::Result<Client> {
        self.reach()?.site()
    }
}

impl Reach {
    pub fn site(self) -> anyhow::Result<Client> {
        self.client.ok_or_else(|| {
            Wrong(
                "this command is for a site; start `relume up`, or name a collector with --config or --url"
                    .into(),
            )
            .into()
        })
    }

    /// Asks the site about `wanted`. `None` if the answer is to be had from the local jobs: for one that is running, and
    /// for what `relume up` does not know.
    pub fn ask<T>(
        &self,
        wanted: &str,
        of_site: impl FnOnce(&Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<Option<T>> {
        match &self.client {
            Some(client) if self.is_named => of_site(client).map(Some),
            Some(client) if !local_jobs::is_running(wanted) => match of_site(client) {
                Err(error) if error.is::<Missing>() => Ok(None),
                answer => answer.map(Some),
            },
            _ => Ok(None),
        }
    }
}
