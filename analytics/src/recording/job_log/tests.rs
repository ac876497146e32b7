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
        SACCT.replace("sbatch a", "sbatch --wrap \"a | b\n2 > c\""),
        SACCT.replace("2026-01-01T0", "2026/1/1 "),
        SACCT.replace("\n8|", "\n8.0|").replace("7_1.batch||", "7_1.0|ada|"),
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
        (SACCT.replace("2026-01-01T", "01/02/2026 "), "line 2: cannot read \"01/02/2026 00:00:00\""),
        ("a title\n".into(), "holds no job"),
    ] {
        let said = read(&text).unwrap_err();
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn a_line_of_sacct_that_cannot_be_read_is_named_and_costs_no_other() {
    for (text, line, expected) in [
        (SACCT.replace("|30:00|", "|half an hour|"), 5, "cannot read \"half an hour\""),
        (SACCT.replace("2026-01-01T00:01:00", "01/02/2026 00:01"), 4, "the day or the month may be first"),
        (SACCT[..SACCT.len() - 40].into(), 5, "it has 4 fields too few"),
        (SACCT.replace("|2026-01-01T00:02:00|Unknown|09:30|4|RUNNING|sbatch b", ""), 4, "6 fields too few"),
        (SACCT.replace("\n8|", "\n1.2E+07|"), 4, "a job's id"),
    ] {
        let log = read(&text).unwrap();
        assert_eq!((log.jobs.len(), log.skipped.len(), log.skipped[0].line), (2, 1, line), "{text}");
        assert!(log.warning(Path::new("jobs")).unwrap().contains(expected), "{:?}", log.skipped);
    }
}

#[test]
fn a_job_name_may_hold_anything_wherever_its_column_is() {
    let columns = [
        ("JobID", "7"),
        ("User", "ada"),
        ("Partition", "gpu"),
        ("Submit", "2026-01-01T00:00:00"),
        ("Start", "2026-01-01T00:00:10"),
        ("End", "2026-01-01T01:00:10"),
        ("ReqCPUS", "4"),
    ];
    let nameless = |text: &str| {
        let mut log = read(text).unwrap_or_else(|error| panic!("{error}\n{text}"));
        log.jobs.iter_mut().for_each(|job| job.traits.program = 0);
        log
    };
    for place in 1..=columns.len() {
        for separator in ["|", ","] {
            let log = |name: &str| {
                let row = |name| {
                    let mut row: Vec<&str> = columns.iter().map(|it| it.1).collect();
                    row.insert(place, name);
                    row.join(separator)
                };
                let mut titles: Vec<&str> = columns.iter().map(|it| it.0).collect();
                titles.insert(place, "JobName");
                [titles.join(separator), row("first"), row(name), row(name), row("last")].join("\n")
            };
            for name in
                ["a\nb", "a\n\nb\r\nc", "\n", "a\n8", "a|b,c", "a|2\nb,3", "\"a", "a\"b\"", "total\nx"]
            {
                assert_eq!(nameless(&log(name)), nameless(&log("plain")), "{}", log(name));
            }
        }
    }
    let twice = SACCT.replace("melt", "a|b\nc").replace("sbatch ", "sbatch -J 'a|b\nc' ");
    assert_eq!(nameless(&twice), nameless(SACCT));
    assert_eq!(read(&twice).unwrap().jobs[0].traits.program, name_hash("a|b\nc"));
    assert_eq!(nameless(&SACCT.replace('|', ",").replace("melt", "\"a,\n\"\"b\"")), nameless(SACCT));
}

#[test]
fn fields_that_fit_in_two_ways_are_not_guessed() {
    let header = "JobID|User|JobName|Partition|WorkDir|Submit|Start|End\n";
    let row = |start: &str| format!("{start}|gpu|/home|1767225600|1767225610|1767225620\n");
    for (odd, lines) in [("8|ada|a|b", vec![3]), ("8|ada|a\n9|bob|b", vec![3, 4])] {
        let log = read([header, &row("7|ada|a"), &row(odd)].concat()).unwrap();
        assert_eq!((log.jobs.len(), log.skipped.iter().map(|it| it.line).collect()), (1, lines));
    }
}

#[test]
fn sacct_reads_the_same_after_a_spreadsheet_has_made_numbers_of_its_times() {
    let log = |rows: &str| read(format!("JobID;User;Timelimit;Submit;Start;End;Elapsed\n{rows}"));
    let written = log(
        "7;ada;06:00:00;2026-01-01T12:00:00;2026-01-01T12:01:00;2026-01-01T13:01:00;01:00:00\n\
                       8;ada;1-00:00:00;2026-01-13T00:00:00;2026-01-13T00:00:00;2026-01-13T00:00:07;00:00:07\n",
    );
    let serials = "7;ada;0,25;46023,5;46023,50069;46023,54236;0,041666667\n7;;;46023,5;46023,5;46023,6;0,1\n\
                   8;ada;1-00:00:00;46035;46035;46035,00008;8,10185E-05\n";
    let american = "7;ada;360;1/1/2026 12:00;1/1/2026 12:01;1/1/2026 1:01 PM;3600\n\
                    8;ada;1440;1/13/2026 0:00;1/13/2026 0:00;1/13/2026 0:00:07;7\n";
    assert!(written.is_ok());
    for saved in [serials, &serials.replace("1-00:00:00", "1"), american] {
        assert_eq!(log(saved), written, "{saved}");
    }
    let unclear = american.replace(";360;", ";0,5;").replace(";1440;", ";24;");
    assert!(log(&unclear).unwrap_err().contains("may be a spreadsheet's days"));
}
