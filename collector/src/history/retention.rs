//! Which segments stay.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use relume_analytics::history::{GPUS, JOBS, NODES, PROCESSES};

const TABLES: [&str; 4] = [NODES, PROCESSES, JOBS, GPUS];

struct Kept {
    segment: PathBuf,
    bytes: u64,
    written: Option<Timestamp>,
}

pub struct Retention {
    folder: PathBuf,
    max_bytes: u64,
    pub bytes: u64,
    /// Oldest first.
    kept: VecDeque<Kept>,
    is_tidy: bool,
}

impl Retention {
    pub fn new(folder: &Path, max_bytes: u64, segments: impl Iterator<Item = PathBuf>) -> Self {
        let mut it =
            Self { folder: folder.to_owned(), max_bytes, bytes: 0, kept: VecDeque::new(), is_tidy: false };
        segments.for_each(|segment| it.note(segment));
        it
    }

    fn note(&mut self, segment: PathBuf) {
        let files = TABLES.map(|table| self.folder.join(table).join(&segment).metadata());
        let files = || files.iter().flatten();
        let (bytes, written) = (
            files().map(|file| file.len()).sum(),
            files().filter_map(|file| file.modified().ok()?.try_into().ok()).max(),
        );
        self.bytes += bytes;
        self.kept.push_back(Kept { segment, bytes, written });
    }

    /// A crash leaves drafts, and the first tables of a segment whose samples will be written again. Those that another
    /// thread is writing look the same, so every writer calls this before it writes, and only the first call acts.
    ///
    /// It is not done on opening: a second collector gets that far before it learns that the folder is in use.
    pub fn remove_unfinished(&mut self) {
        if std::mem::replace(&mut self.is_tidy, true) {
            return;
        }
        let whole: HashSet<&Path> = self.kept.iter().map(|kept| kept.segment.as_path()).collect();
        let list = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten();
        for day in TABLES.into_iter().flat_map(|table| list(self.folder.join(table))) {
            for file in list(day.path()) {
                let segment = Path::new(&day.file_name()).join(file.file_name()).with_extension("parquet");
                let is_ours =
                    segment.file_stem().and_then(|stem| stem.to_str()?.parse::<u64>().ok()).is_some();
                if is_ours && !whole.contains(segment.as_path()) {
                    self.remove(&segment);
                }
            }
        }
    }

    /// The newest segment stays, however large it is.
    pub fn add(&mut self, segment: PathBuf) {
        self.note(segment);
        self.drop_while(|it| it.bytes > it.max_bytes && it.kept.len() > 1);
    }

    pub fn expire(&mut self, before: Timestamp) {
        self.remove_unfinished();
        self.drop_while(|it| {
            it.kept.front().and_then(|oldest| oldest.written).is_some_and(|time| time < before)
        });
    }

    fn drop_while(&mut self, is_over: impl Fn(&Self) -> bool) {
        while is_over(self)
            && let Some(oldest) = self.kept.pop_front()
        {
            self.remove(&oldest.segment);
            self.bytes -= oldest.bytes;
        }
    }

    /// What cannot be removed only takes room, and a day's folder stays while it holds anything.
    pub fn remove(&self, segment: &Path) {
        for path in TABLES.map(|table| self.folder.join(table).join(segment)) {
            let _ = fs::remove_file(path.with_extension("draft"));
            let _ = fs::remove_file(&path);
            let _ = path.parent().map(fs::remove_dir);
        }
    }
}
