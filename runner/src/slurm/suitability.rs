//! Whether a node has the features and the GPUs that a job has asked Slurm for.

use super::view::JobView;

/// What `sinfo -N -O` is asked for. No value has a space, and a field's width would cut a longer one.
pub const FIELDS: &str = "NodeList:300,StateLong:60,Features:2000,Gres:2000,GresUsed:2000";

/// One line of the answer.
pub struct NodeView<'a> {
    pub name: &'a str,
    pub state: &'a str,
    features: &'a str,
    gres: &'a str,
    gres_used: &'a str,
}

/// The number of GPUs of this model, or of any, in a list such as `gpu:a100:4(S:0-1),mps:100`. Jobs' records write
/// `gres:gpu:2` or `gres/gpu=2`, and leave out a count of 1.
fn gpus(list: &str) -> Vec<(Option<String>, u64)> {
    let bare: String =
        list.split('(').map(|piece| piece.split_once(')').map_or(piece, |(_, rest)| rest)).collect();
    let one = |item: &str| {
        let mut words =
            item.split([':', '/', '=']).skip_while(|word| *word == "gres").filter(|word| !word.is_empty());
        let rest: Vec<_> = words.next().filter(|name| *name == "gpu").map(|_| words.collect())?;
        let count = rest.last().and_then(|word| word.parse().ok());
        let model = rest[..rest.len() - usize::from(count.is_some())].first();
        Some((model.map(|model| model.to_ascii_lowercase()), count.unwrap_or(1)))
    };
    bare.split(',').filter_map(one).collect()
}

/// For a constraint such as `a&(b|c)`. One in brackets or with counts shares features among the job's nodes, so any node
/// that has one of them may serve.
fn satisfies(constraint: &str, has: &dyn Fn(&str) -> bool) -> bool {
    let (mut depth, mut last_operator) = (0, None);
    for (at, c) in constraint.char_indices() {
        match c {
            '(' | '[' => depth += 1,
            ')' | ']' => depth -= 1,
            '&' | ',' | '|' if depth == 0 => last_operator = Some(at),
            _ => {}
        }
    }
    match (last_operator.map(|at| constraint.split_at(at)), constraint.rsplit_once('*')) {
        // Slurm takes the operators from left to right.
        (Some((left, right)), _) if right.starts_with('|') || constraint.contains('*') => {
            satisfies(left, has) || satisfies(&right[1..], has)
        }
        (Some((left, right)), _) => satisfies(left, has) && satisfies(&right[1..], has),
        (None, Some((feature, count))) if count.parse::<u32>().is_ok() => satisfies(feature, has),
        (None, _) if constraint.starts_with(['(', '[']) => {
            constraint.get(1..constraint.len() - 1).is_none_or(|inner| satisfies(inner, has))
        }
        (None, _) => has(constraint),
    }
}

impl<'a> NodeView<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let (name, state) = (words.next()?, words.next()?);
        let [features, gres, gres_used] = [(); 3].map(|()| words.next().unwrap_or_default());
        Some(Self { name, state, features, gres, gres_used })
    }

    fn has_gpus(&self, job: &JobView, used: &str) -> bool {
        let count = |list, model: &Option<String>| {
            gpus(list).iter().filter(|it| model.is_none() || it.0 == *model).map(|it| it.1).sum::<u64>()
        };
        // Of the GPUs that a job asks for in all, a node must have its share.
        let nodes = job.number("NumNodes").unwrap_or(1).max(1);
        let asked = [("TresPerNode", 1), ("TresPerJob", nodes), ("TresPerTask", 1), ("TresPerSocket", 1)];
        let mut asked = asked.into_iter().flat_map(|(key, among)| {
            gpus(job.text(key).unwrap_or_default())
                .into_iter()
                .map(move |(model, count)| (model, count.div_ceil(among)))
        });
        asked.all(|(model, needed)| count(self.gres, &model).saturating_sub(count(used, &model)) >= needed)
    }

    /// Whether it could run the job if it were empty.
    pub fn suits(&self, job: &JobView) -> bool {
        let has = |feature: &str| self.features.split(',').any(|own| own == feature);
        job.text("Features").is_none_or(|constraint| satisfies(constraint, &has)) && self.has_gpus(job, "")
    }

    pub fn has_room_for(&self, job: &JobView) -> bool {
        (self.state.starts_with("idle") || self.state.starts_with("mix"))
            && self.has_gpus(job, self.gres_used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(fields: &str) -> JobView {
        JobView::components(&format!("JobId=1 JobName=j\n JobState=RUNNING {fields}"), 1).unwrap().remove(0)
    }

    #[test]
    fn a_node_suits_a_job_only_with_its_features_and_gpus() {
        let node =
            NodeView::parse("n1  mixed  intel,ib  gpu:a100:4(S:0,1),mps:400  gpu:a100:3(IDX:0,2-3),mps:0")
                .unwrap();
        for (fields, suits, has_room) in [
            ("Features=(null)", true, true),
            ("Features=intel&ib", true, true),
            ("Features=amd", false, true),
            ("Features=ib,amd", false, true),
            ("Features=(amd|intel)&ib", true, true),
            ("Features=intel|amd&big", false, true),
            ("Features=[amd*2&intel*1]", true, true),
            ("Features=[rack1|rack2]", false, true),
            ("TresPerNode=gres:gpu", true, true),
            ("TresPerNode=gres:gpu:2", true, false),
            ("TresPerNode=gres/gpu:A100=4", true, false),
            ("TresPerNode=gres/gpu:v100:1", false, false),
            ("TresPerNode=gres:gpu:8", false, false),
            ("NumNodes=2 TresPerJob=gres/gpu=8", true, false),
        ] {
            assert_eq!(
                (node.suits(&job(fields)), node.has_room_for(&job(fields))),
                (suits, has_room),
                "{fields}"
            );
        }
        assert!(
            !NodeView::parse("n2 idle (null) (null) gpu:0").unwrap().suits(&job("TresPerNode=gres:gpu:1"))
        );
    }
}
