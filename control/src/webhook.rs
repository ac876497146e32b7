//! What a delivery of Alertmanager's webhook adds to the journal.
//!
//! Alertmanager delivers whole groups again and again, and each member of its cluster may. So a firing is named by its
//! labels and its start, and the cluster's state takes each name once.

use std::collections::BTreeMap;

use jiff::Timestamp;
use relume_protocol::config::AlertRule;
use relume_protocol::event::{ActionKind, Alert, EventKind, JobRef, json_line};
use relume_protocol::id::{AlertId, NodeName};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::cluster::{ClusterState, Job};

const NAME_CHARS: usize = 200;

/// The fields of Alertmanager's webhook, version 4, that relume reads.
#[derive(Debug, Deserialize, ToSchema)]
pub struct Delivery {
    pub alerts: Vec<Delivered>,
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Delivered {
    pub status: State,
    pub labels: BTreeMap<String, String>,
    pub starts_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Firing,
    Resolved,
}

relume_protocol::word_enum! {
    Fate {
        /// The controller weighs its action.
        Accepted = "accepted",
        Repeated = "repeated",
        Resolved = "resolved",
        /// No rule matches its labels.
        NoRule = "no_rule",
        /// Its labels name no job, and no node with one.
        NoTarget = "no_target",
    }
}

impl Delivered {
    pub fn id(&self) -> AlertId {
        AlertId::derive(&json_line(&(&self.labels, self.starts_at.as_millisecond())))
    }

    /// To Prometheus, an empty label is none.
    fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn admit(
        &self,
        rules: &[AlertRule],
        cluster: &ClusterState,
    ) -> (Fate, Option<(EventKind, Option<JobRef>)>) {
        let id = self.id();
        if self.status == State::Resolved {
            return (
                Fate::Resolved,
                cluster.alerts.pending.contains_key(&id).then_some((EventKind::AlertResolved { id }, None)),
            );
        } else if cluster.alerts.has_seen(&id) {
            return (Fate::Repeated, None);
        }
        let matches = |rule: &&AlertRule| {
            rule.labels.iter().all(|(name, value)| self.label(name).unwrap_or("") == value)
        };
        let Some(rule) = rules.iter().find(matches) else { return (Fate::NoRule, None) };
        let Some((node, about)) = self.target(rule, cluster) else { return (Fate::NoTarget, None) };
        let name = self.label("alertname").unwrap_or("without a name").chars().take(NAME_CHARS).collect();
        (
            Fate::Accepted,
            Some((EventKind::AlertReceived(Alert { id, name, action: rule.action, node }), about)),
        )
    }

    fn target(&self, rule: &AlertRule, cluster: &ClusterState) -> Option<(NodeName, Option<JobRef>)> {
        let node = |label: &str| find_node(cluster, self.label(label)?);
        let node_label = rule.node_label.as_deref().unwrap_or("node");
        let named = node(node_label);
        if named.is_none() && self.label(node_label).is_some() {
            return None;
        }
        let is_drain = rule.action == ActionKind::Drain;
        let Some(wanted) = self.label(rule.job_label.as_deref().unwrap_or("job_id")) else {
            // An alert that is meant for one job must not fall on all of a node's. On relume's own metrics, `instance`
            // is the collector.
            let node = match (&rule.job_label, &rule.node_label) {
                (Some(_), _) => return None,
                (None, Some(_)) => named?,
                (None, None) => named.or_else(|| node("instance"))?,
            };
            return (is_drain || cluster.running_on(&node).next().is_some()).then_some((node, None));
        };
        // One that is between two attempts counts, so that the firing is spent on the attempt that it was about.
        let is_there =
            |job: &&Job| job.outcome().is_none() && named.as_ref().is_none_or(|node| job.is_on(node));
        let found: Vec<_> = cluster.jobs_called(wanted).into_iter().filter(is_there).collect();
        let [job] = found[..] else { return None };
        Some((job.node()?.clone(), (!is_drain).then(|| job.about.clone())))
    }
}

/// An `instance` has a port, and often a domain that the node's name lacks.
fn find_node(cluster: &ClusterState, label: &str) -> Option<NodeName> {
    let host = label.split(':').next()?;
    [host, host.split('.').next()?]
        .into_iter()
        .filter_map(|name| name.parse().ok())
        .find(|name| cluster.nodes.get(name).is_some())
}
