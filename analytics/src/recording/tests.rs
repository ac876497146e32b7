use relume_protocol::counters::NodeCounter as N;
use relume_protocol::event::FindingKind;

use super::*;

const MEMINFO: &str = "#Time,ProducerName,MemAvailable,AnonPages,Dirty\n\
                       1700000000.002,n1,5000,1200,0\n1700000001.002,n1,4000,2200,0\n1700000002.002,n1,30";
const PROCSTAT: &str = "#Time,ProducerName,cores_up,user,nice,sys,procs_running\n\
                        1700000001.003,n1,2,100,1,7,3\n1700000002.001,n1,2,300,1,7,3\n";

fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn samples(meminfo: &str) -> Result<Vec<Arc<Sample>>, String> {
    let folder = folder(&[("MemInfo.csv", meminfo), ("procstat", PROCSTAT)]);
    let mut samples = Vec::new();
    replay(folder.path(), |sample| samples.push(sample)).map(|()| samples).map_err(|error| error.to_string())
}

#[test]
fn files_that_start_apart_are_joined_by_time_and_a_cut_last_line_is_dropped() {
    let samples = samples(MEMINFO).unwrap();
    let column = |counter| samples.iter().map(|sample| sample.counters.get(counter)).collect::<Vec<_>>();
    assert_eq!(column(N::AnonBytes), [Some(1200 * 1024), Some(2200 * 1024), None]);
    assert_eq!(column(N::CpuUserMicros), [None, Some(1_010_000), Some(3_010_000)]);
    assert_eq!((samples[0].node.as_str(), samples[0].interval.as_secs()), ("n1", 1));
}

#[test]
fn a_file_as_people_save_it_reads_the_same() {
    let variants = [
        MEMINFO.replace(',', ";").replace('.', ","),
        MEMINFO.replace(',', "\t").replace('\n', "\r\n\r\n"),
        MEMINFO.replace("#Time", "\u{feff}Memory of n1\n\n\"TIME\"").replace("AnonPages", " anon pages "),
        MEMINFO.replace('\n', "\r").replace("1700000001.002", "1.700000001002E+09"),
        MEMINFO.replace("1200", "\"1,200\"").replace("2200", "2200.0"),
        MEMINFO
            .replace("1700000000.002", "2023-11-14 22:13:20.002")
            .replace("1700000001.002", "2023-11-14T23:13:21.002+01"),
    ];
    for variant in variants {
        assert_eq!(samples(&variant), samples(MEMINFO), "{variant}");
    }
}

#[test]
fn what_is_ambiguous_or_damaged_is_named_with_its_line() {
    let cases = [
        (MEMINFO.replace("2200", "2.2E+03"), "line 3: cannot read \"2.2E+03\" in column 4"),
        (MEMINFO.replace("1700000001.002", "01/02/2024 10:00"), "line 3: cannot read \"01/02/2024 10:00\""),
        (MEMINFO.replace("5000,1200,0", "5000"), "line 2: it has 3 fields"),
        (MEMINFO.replace("5000", "5,000"), "line 2: it has 6 fields"),
        (MEMINFO.replace("MemAvailable", "x"), "no column MemAvailable"),
        ("1,2,3\n".into(), "no line near its top is a header"),
    ];
    for (text, message) in cases {
        let error = samples(&text).unwrap_err();
        assert!(error.contains("MemInfo.csv") && error.contains(message), "{error}");
    }
}

#[test]
fn labels_come_from_the_data_set_and_from_the_run() {
    let read = |labels| {
        let own = "kind,start,end\nhang,2023-11-14T22:13:20Z,2023-11-14T22:13:21Z\n";
        let folder =
            folder(&[("runs/07/meminfo.csv", MEMINFO), ("runs/07/labels.csv", own), ("labels.csv", labels)]);
        labelled_runs(folder.path()).map(|mut runs| runs.remove(0).faults).map_err(|error| error.to_string())
    };
    let faults = read("Run;Anomaly;start_s;end_s\n07;none\n7;MemLeak;0,5;1").unwrap();
    assert_eq!(
        faults.iter().map(|fault| fault.kind).collect::<Vec<_>>(),
        [FindingKind::Hang, FindingKind::MemoryLeak]
    );
    assert_eq!(faults[1].start.to_string(), "2023-11-14T22:13:20.502Z");
    assert!(
        read("run,kind,start_s,end_s\n8,hang,0,1").unwrap_err().contains("line 2: there is no folder runs/8")
    );
    assert!(read("run,kind,start_s,end_s\n07,hang,50,60").unwrap_err().contains("no span within the run"));
}

#[test]
fn a_label_for_a_recording_of_several_nodes_names_one() {
    let both = format!("{0}\n{1}", MEMINFO.rsplit_once('\n').unwrap().0, MEMINFO.replace("n1", "n2"));
    let read = |labels| {
        let folder = folder(&[("runs/a/meminfo.csv", &both), ("runs/a/labels.csv", labels)]);
        let counts = |runs: Vec<Run>| runs.iter().map(|run| run.faults.len()).collect::<Vec<_>>();
        labelled_runs(folder.path()).map(counts).map_err(|error| error.to_string())
    };
    assert_eq!(read("kind,node,start_s,end_s\nMemory leak,N2,0,1"), Ok(vec![0, 1]));
    assert!(read("kind,start_s,end_s\nhang,0,1").unwrap_err().contains("several nodes"));
    assert!(read("kind,node,job,start_s,end_s\nhang,n1,melt,0,1").unwrap_err().contains("no job \"melt\""));
}

#[test]
fn ldms_may_write_milliseconds_and_keep_its_header_apart() {
    let expected = samples(&MEMINFO.replace(".002,", ".002345,")).unwrap();
    let (header, rows) = MEMINFO.split_once('\n').unwrap();
    let in_milliseconds = MEMINFO.replace("#Time", "#Time_msec,Time_usec").replace(".002,", "002,345,");
    let with_micros = MEMINFO.replace("#Time", "#Time,Time_usec");
    for text in [
        in_milliseconds,
        with_micros.replace(".002,", ".002345,2345,"),
        with_micros.replace(".002,", ",2345,"),
        MEMINFO.replace("#Time", "#Time_usec").replace(".002,", "002345,"),
        MEMINFO.replace(".002,", "002345000,").replace("AnonPages", "AnonPages.value"),
    ] {
        assert_eq!(samples(&text).as_ref(), Ok(&expected), "{text}");
    }

    let rows = rows.replace(".002,", ".002345,");
    let (first, later) = rows.split_once('\n').unwrap();
    let reordered = ("#Time,AnonPages,MemAvailable,Dirty,ProducerName", "1700000001.002345,2200,4000,0,n1\n");
    for files in [
        vec![("meminfo", rows.as_str()), ("meminfo.HEADER", header)],
        vec![("meminfo.1", first), ("meminfo.2", later), ("meminfo.3", ""), ("meminfo.HEADER", header)],
        vec![
            ("meminfo.1", first),
            ("meminfo.HEADER.1", header),
            ("meminfo.2", reordered.1),
            ("meminfo.HEADER.2", reordered.0),
        ],
    ] {
        let (folder, mut read) = (folder(&[&files[..], &[("procstat", PROCSTAT)]].concat()), Vec::new());
        replay(folder.path(), |sample| read.push(sample)).unwrap();
        let counters =
            |samples: &[Arc<Sample>]| samples.iter().map(|it| (it.time, it.counters)).collect::<Vec<_>>();
        assert_eq!(counters(&read), counters(&expected), "{files:?}");
    }
    assert!(samples(&rows).unwrap_err().contains("put the .HEADER file beside it"));
}

#[test]
fn a_file_s_other_times_tell_what_one_that_is_unclear_means() {
    let read = |times: &str| {
        let rows: String = times.split('|').map(|time| format!("{time},n1\n")).collect();
        let folder = folder(&[("trace", &format!("time,node\n{rows}"))]);
        let times = |failures: Vec<Failure>| failures.iter().map(|it| it.time).collect::<Vec<_>>();
        failures(&folder.path().join("trace")).map(times).map_err(|error| error.to_string())
    };
    // Noon on 2 January 2026, and the start of the 13th.
    for times in [
        "46024.5|46035",
        "46024.5|2026-01-13",
        "1767355200000|1768262400000",
        "1767355200000000|1768262400000000000",
        "20260102120000|20260113",
        "1/2/2026 12:00|1/13/2026",
        "02/01/2026 12:00:00.000|13/01/2026 0:00",
    ] {
        assert_eq!(read(times), Ok(vec![1_767_355_200.0, 1_768_262_400.0]), "{times}");
    }
    assert_eq!(read("0|46024.5|90000"), Ok(vec![0.0, 46_024.5, 90_000.0]));
    assert!(read("46024|46035").unwrap_err().contains("a spreadsheet's dates, or seconds"));
    assert!(read("46024.5|46025|46026|46027|3").unwrap_err().contains("line 6: cannot read \"3\""));
    assert!(read("1/2/2026 12:00|1/3/2026 12:00").unwrap_err().contains("the day or the month may be first"));
}
