//! The table `processes`. It is most of history, so its columns are read where they lie.

use std::ops::Range;
use std::sync::Arc;

use polars_arrow::array::{BooleanArray, PrimitiveArray, StaticArray, Utf8ViewArray};
use polars_core::prelude::{ChunkedArray, Column, PolarsDataType, PolarsResult};
use relume_protocol::counters::{ProcessCounter, ProcessCounters};
use relume_protocol::sample::{Identity, Labels, Process};

use super::HistoryError;
use super::table::{Read, Table};

/// `None` if no row has a value, as in a column that an older release did not write.
struct Cells<A>(Option<A>);

impl<A: StaticArray> Cells<A> {
    fn of<T: PolarsDataType<Array = A>>(
        table: &Table,
        name: &str,
        typed: fn(&Column) -> PolarsResult<&ChunkedArray<T>>,
    ) -> Read<Self> {
        let column = table.frame.column(name).ok().filter(|column| column.null_count() < column.len());
        let column = column.map(typed).transpose().map_err(HistoryError::at(&table.path))?;
        Ok(Self(column.map(|column| column.rechunk().downcast_as_array().clone())))
    }

    fn get(&self, row: usize) -> Option<A::ValueT<'_>> {
        self.0.as_ref()?.get(row)
    }
}

type Numbers = Cells<PrimitiveArray<u64>>;
type Texts = Cells<Utf8ViewArray>;

pub struct Processes {
    table: Table,
    /// Those of each sample.
    rows: Vec<Range<usize>>,
    pid: Numbers,
    start_ticks: Numbers,
    parent: Numbers,
    rank: Numbers,
    slurm_job: Numbers,
    name: Texts,
    job: Texts,
    state: Texts,
    container: Texts,
    pod: Texts,
    ended: Cells<BooleanArray>,
    counters: Vec<(ProcessCounter, PrimitiveArray<u64>)>,
}

impl Processes {
    pub fn of(table: Table, samples: usize) -> Read<Self> {
        let numbers = |name| Cells::of(&table, name, Column::u64);
        let texts = |name| Cells::of(&table, name, Column::str);
        let (sample, mut next) = (numbers("sample")?, 0);
        let sample = sample.0.as_ref().map_or(&[][..], |it| it.values());
        let rows_of = |index| {
            let first = next;
            next += sample[first..].iter().take_while(|&&it| it == index).count();
            first..next
        };
        let mut counters = Vec::new();
        for &counter in ProcessCounter::ALL {
            counters.extend(numbers(counter.as_str())?.0.map(|column| (counter, column)));
        }
        Ok(Self {
            rows: (0..samples as u64).map(rows_of).collect(),
            pid: numbers("pid")?,
            start_ticks: numbers("start_ticks")?,
            parent: numbers("parent")?,
            rank: numbers("rank")?,
            slurm_job: numbers("slurm_job")?,
            name: texts("name")?,
            job: texts("job_id")?,
            state: texts("state")?,
            container: texts("container")?,
            pod: texts("pod")?,
            ended: Cells::of(&table, "ended", Column::bool)?,
            counters,
            table,
        })
    }

    /// That of `old`, if it is the same.
    fn identity(&self, row: usize, old: Option<&Process>) -> Option<Arc<Identity>> {
        let small = |column: &Numbers| column.get(row).map(u32::try_from).transpose().ok();
        let (pid, start_ticks, parent) =
            (small(&self.pid)??, self.start_ticks.get(row)?, small(&self.parent)??);
        let (rank, slurm_job) = (small(&self.rank)?, small(&self.slurm_job)?);
        let (name, job, container, pod) =
            (self.name.get(row)?, self.job.get(row), self.container.get(row), self.pod.get(row));
        let is_same = |old: &&Arc<Identity>| {
            (old.start_ticks, old.parent, old.rank, old.labels.slurm_job)
                == (start_ticks, parent, rank, slurm_job)
                && (old.name.as_str(), old.job.as_ref().map(|id| id.as_str())) == (name, job)
                && (old.labels.container.as_deref(), old.labels.pod.as_deref()) == (container, pod)
        };
        old.map(|old| &old.identity).filter(is_same).cloned().or_else(|| {
            let labels =
                Labels { slurm_job, container: container.map(String::from), pod: pod.map(String::from) };
            let job = job.map(str::parse).transpose().ok()?;
            Some(Arc::new(Identity { pid, start_ticks, parent, name: name.to_owned(), job, rank, labels }))
        })
    }

    /// A sample's processes, from those of its node's sample `before`. A node's first in the segment has a row for every
    /// process, and only shares identities with the one before.
    pub fn of_sample(&self, index: usize, before: &[Process], is_first: bool) -> Read<Vec<Process>> {
        let rows = self.rows[index].clone();
        let (mut gone, changed): (Vec<_>, Vec<_>) = rows.partition(|&row| self.ended.get(row) == Some(true));
        gone.sort_by_key(|&row| self.pid.get(row));
        let pid = |process: &Process| Some(u64::from(process.identity.pid));
        let is_left =
            |old: &&Process| gone.binary_search_by_key(&pid(old), |&row| self.pid.get(row)).is_err();
        let mut earlier = before.iter().filter(is_left).peekable();
        let mut now = Vec::<Process>::with_capacity(before.len().max(changed.len()));
        let mut places = Vec::with_capacity(changed.len());
        for row in changed {
            let own = self.pid.get(row);
            while let Some(unchanged) = earlier.next_if(|old| pid(old) < own) {
                if !is_first {
                    now.push(unchanged.clone());
                }
            }
            let identity = self.identity(row, earlier.next_if(|old| pid(old) == own));
            let identity = identity
                .filter(|_| now.last().is_none_or(|last| pid(last) < own))
                .ok_or_else(|| self.table.damaged(row))?;
            let state = self.state.get(row).and_then(|state| state.bytes().next()).unwrap_or(b'?');
            places.push((row, now.len()));
            now.push(Process { identity, state, counters: ProcessCounters::default() });
        }
        // Column by column, since a row's values lie far apart.
        for (counter, column) in &self.counters {
            let (values, known) = (&column.values()[..], column.validity());
            for &(row, place) in
                places.iter().filter(|(row, _)| known.is_none_or(|known| known.get_bit(*row)))
            {
                now[place].counters.set(*counter, Some(values[row]));
            }
        }
        if !is_first {
            now.extend(earlier.cloned());
        }
        Ok(now)
    }
}
