//! What the kernel and jobs tell an agent.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use relume_host::procfs::Proc;
use relume_host::sampler::{Runners, Sampler, Scope};
use relume_protocol::frame::{Decoder, Encoder, Part};
use relume_protocol::id::JobId;
use relume_runner::progress::notify::{self, Notice};

use super::{Parser, with_files};

const FILES: [(&str, &str); 12] = [
    (
        "7/stat",
        "7 (a) b) R 1 7 7 0 -1 0 11 0 12 0 300 100 20 30 20 0 1 0 99 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 3 0\n",
    ),
    (
        "7/status",
        "State:\tD (disk)\nVmRSS:\t 90 kB\nRssAnon:\t 80 kB\nRssShmem:\t 0 kB\nVmSwap:\t 1 kB\nCpus_allowed:\tff,00000003\nvoluntary_ctxt_switches:\t5\n",
    ),
    ("7/schedstat", "5 9000000 1\n"),
    ("7/io", "rchar: 1\nwchar: 2\nread_bytes: 3\nwrite_bytes: 4\n"),
    ("7/cgroup", "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0\n"),
    ("stat", "cpu  1 2 3 4 5 6 7 8\ncpu0 1\nctxt 9\nprocesses 3\nprocs_running 2\nprocs_blocked 0\n"),
    ("meminfo", "MemTotal: 900 kB\nMemAvailable: 800 kB\nAnonPages: 5 kB\n"),
    ("vmstat", "pgmajfault 4\nworkingset_refault_file 2\n"),
    ("pressure/io", "some avg10=0.00 total=12\nfull avg10=0.00 total=3\n"),
    ("diskstats", "8 0 sda 1 2 3 4 5 6 7 8 9 10\n8 1 sda1 1 2 3 4 5 6 7 8 9 10\n"),
    ("net/dev", "eth0: 1 2 3 4 5 6 7 8 9 10 11 12\n"),
    ("loadavg", "0.1 0.1 0.1 1/90 7\n"),
];

/// The input is the files' texts, each ended by a NUL. They follow a sound sample, and the frames of both must decode.
pub const PROC: Parser = Parser {
    name: "proc",
    seeds: || vec![FILES.map(|file| file.1).join("\0").into()],
    check: |bytes| {
        with_files(&FILES.map(|(name, text)| (name, text.as_bytes())), |root| {
            let second = Duration::from_secs(1);
            let mut sampler =
                Sampler::new(Proc::at(root), Scope::Node, "n1".parse().expect("it is a name"), 1, second);
            let mut take = |time| {
                sampler.sample(
                    Timestamp::UNIX_EPOCH,
                    time,
                    &Runners::from([(1, JobId::new(0, 0))]),
                    Vec::new(),
                )
            };
            let first = take(second);
            for ((name, _), text) in FILES.iter().zip(bytes.split(|&byte| byte == 0)) {
                std::fs::write(root.join(name), text).expect("there is room");
            }
            let (samples, mut encoder, mut decoder) =
                ([first, take(2 * second)], Encoder::default(), Decoder::default());
            for sample in &samples {
                let decoded =
                    Part::parse(&encoder.encode(sample.clone())[0]).and_then(|part| decoder.push(part));
                assert_eq!(decoded, Ok(Some(Arc::new(sample.clone()))));
            }
            samples[1].processes.len() == 1
        })
    },
};

/// Each line stands by itself.
pub const NOTIFY: Parser = Parser {
    name: "notify",
    seeds: || {
        vec![
            b"X_RELUME_STEP=12\nTOTAL=90\nWATCHDOG=1\nRELUME_CHECKPOINT=ck/1\nEXTEND_TIMEOUT_USEC=5000000"
                .into(),
        ]
    },
    check: |bytes| {
        let notices = notify::parse(bytes);
        assert_eq!(notices, bytes.split(|&byte| byte == b'\n').flat_map(notify::parse).collect::<Vec<_>>());
        assert!(!notices.contains(&Notice::Total(0)) && !notices.contains(&Notice::Checkpoint("".into())));
        notices.len() == 5
    },
};
