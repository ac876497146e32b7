use super::*;

const SWF: &str = "; MaxProcs: 64\n1 0 10 100 4 1.5 -1 8 600 -1 1 7 1 3 1 -1 -1 -1\n2 50 20 -1 -1 -1 -1 2 -1 -1 5 7 1 3 1 -1 -1 -1\n";
const SACCT: &str = "JobID|User|JobName|Timelimit|Submit|Start|End|Elapsed|NCPUS|State|SubmitLine
7_1|ada|melt|1-00:00:00|2026-01-01T00:00:00|2026-01-01T00:00:10|2026-01-01T01:00:10|01:00:00|2K|CANCELLED by 5|sbatch a
7_1.batch||batch||2026-01-01T00:00:10|2026-01-01T00:00:10|2026-01-01T01:00:10|01:00:00|4|CANCELLED|
8|ada|melt|UNLIMITED|2026-01-01T00:01:00|2026-01-01T00:02:00|Unknown|09:30|4|RUNNING|sbatch b
9_[1-4%2]|ada|melt|30:00|2026-01-01T00:02:00|None|2026-01-01T00:03:00|00:00:00|4|CANCELLED|sbatch c
";

fn read(text: impl AsRef<[u8]>) -> Result<JobLog, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    JobLog::read(file.path(), str::to_owned).map_err(|error| error.to_string())
}

#[test]
fn swf_gives_the_same_however_it_was_saved() {
    let log = read(SWF).unwrap();
    let times: Vec<_> = log
        .jobs
        .iter()
        .map(|job| (job.start, job.end, job.runtime_s, job.size, job.traits.request_s))
        .collect();
    assert_eq!(
        times,
        [(Some(10), Some(110), Some(100.0), 4, Some(600.0)), (Some(70), Some(70), None, 2, None)]
    );
    assert_eq!(log.processors, Some(64));
    for saved in [
        format!("\u{feff}{}", SWF.replace('\n', "\r\n\r\n")),
        format!("Jobs of 2026\njob submit wait\n{}", SWF.replace(' ', "\t")),
        SWF.replace('\n', "\r"),
        SWF.replace(' ', ","),
        SWF.replace(' ', ";").replace('.', ","),
        SWF.replace("-1\n", "-1 ; a remark\n"),
    ] {
        assert_eq!(read(&saved).as_ref(), Ok(&log), "{saved:?}");
    }
}

#[test]
fn sacct_gives_jobs_without_their_steps_and_no_runtime_for_one_that_runs() {
    let log = read(SACCT).unwrap();
    let seen: Vec<_> = log
        .jobs
        .iter()
        .map(|job| {
            (
                job.id.as_str(),
                job.end.map(|end| end - job.submit),
                job.runtime_s,
                job.traits.request_s,
                job.size,
            )
        })
        .collect();
    assert_eq!(
        seen,
        [
            ("7_1", Some(3610), Some(3600.0), Some(86_400.0), 2048),
            ("8", None, None, None, 4),
            ("9_[1-4%2]", Some(60), None, Some(1800.0), 4)
        ]
    );
    for saved in [
        format!("Usage report\n\n{}", SACCT.to_lowercase().replace('\n', "|\r\n")),
        SACCT.replace('|', ";").replace("-01T", "-01 "),
        SACCT.replace("melt", "melt|2|b"),
        SACCT.replace("sbatch a", "sbatch --wrap \"a | b\n2 > c\""),
        SACCT.replace("2026-01-01T0", "2026/1/1 "),
        SACCT.replace("2026-01-01T", "1 Jan 2026 ").replace("JobID", "Job ID"),
        SACCT.replace("2026-01-01T", "01.01.2026 "),
    ] {
        assert_eq!(read(&saved).as_ref(), Ok(&log), "{saved}");
    }
}

#[test]
fn what_cannot_be_read_is_named_with_its_line() {
    for (text, expected) in [
        (SWF.replace("600", "10m"), "line 2: cannot read \"10m\" in field 9"),
        (SWF[..SWF.len() - 9].into(), "line 3: it has 15 fields"),
        (SACCT.split_once('\n').unwrap().1.into(), "no header row"),
        (SACCT.replace("Submit|", "Eligible|"), "no column Submit"),
        (SACCT.replace("30:00|", "half an hour|"), "line 5: cannot read \"half an hour\""),
        (SACCT.replace("2026-01-01T00:01:00", "01/02/2026 00:01"), "the day or the month may be first"),
        (SACCT[..SACCT.len() - 40].into(), "line 5: it has 4 fields too few"),
        ("a title\n".into(), "holds no job"),
    ] {
        let said = read(&text).unwrap_err();
        assert!(said.contains(expected), "{said}");
    }
}
