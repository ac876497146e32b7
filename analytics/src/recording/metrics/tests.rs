use super::*;

const MOMENTS: usize = 6;

fn read_two(baseline: &str, table: &str) -> Result<Tables, String> {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a", "b"].map(|name| folder.path().join(name));
    std::fs::write(&paths[0], baseline).unwrap();
    std::fs::write(&paths[1], table).unwrap();
    Tables::read(&paths[0], &paths[1]).map_err(|error| error.to_string())
}

fn read(text: &str) -> Tables {
    read_two(text, text).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

/// Writes `rows` for each moment, with `@` for its number.
fn lines(rows: &str) -> String {
    (0..MOMENTS).map(|moment| rows.replace('@', &moment.to_string()) + "\n").collect()
}

fn dropped(tables: &Tables) -> String {
    let word = |reason| serde_json::to_value(reason).unwrap().as_str().unwrap().to_owned();
    tables.dropped.iter().map(|it| [&it.column, "=", &word(it.reason), " "].concat()).collect()
}

/// Each metric is given with its value at the last moment.
#[track_caller]
fn assert_reads(text: &str, metrics: &[(&str, f64)], left_out: &str) {
    let tables = read(text);
    let last = tables.moments.last().unwrap().iter().copied();
    assert_eq!(tables.metrics.iter().map(String::as_str).zip(last).collect::<Vec<_>>(), metrics, "{text}");
    assert_eq!((tables.moments.len(), dropped(&tables).trim()), (MOMENTS, left_out), "{text}");
    assert!(tables.warnings.is_empty(), "{:?}", tables.warnings);
}

#[test]
fn sadf_has_a_table_for_each_activity_and_a_row_for_each_device() {
    let text = format!(
        "# hostname;interval;timestamp;CPU;%user\n{}n1;-1;2026-01-01 00:00:06 UTC;LINUX-RESTART\t(2 CPU)\n\
         # hostname;interval;timestamp;tps\n{}# hostname;interval;timestamp;DEV;tps\n{}",
        lines("n1;1;2026-01-01 00:00:0@ UTC;-1;1@.50\nn1;1;2026-01-01 00:00:0@ UTC;1;2@.00"),
        lines("n1;1;2026-01-01 00:00:0@ UTC;3@.00"),
        lines("n1;1;2026-01-01 00:00:0@ UTC;sda;4@.00"),
    );
    assert_reads(
        &text,
        &[("%user", 15.5), ("%user[CPU=1]", 25.0), ("tps", 35.0), ("tps[DEV=sda]", 45.0)],
        "interval=bookkeeping timestamp=time CPU=device DEV=device hostname=text",
    );
    let moments: Vec<usize> = read(&text).rows.iter().map(|row| row.moment).collect();
    assert_eq!((moments.len(), &moments[..4], moments[12]), (24, &[0, 0, 1, 1][..], 0));
    let across = "# hostname;interval;timestamp;CPU;%user[...]\nn1;1;1767225600;0;1.5;1;2.5\n";
    assert!(read_two(across, across).unwrap_err().contains("without -h"));
}

#[test]
fn columns_may_be_separated_by_spaces() {
    let header = "procs ---memory--- -----timestamp-----\n r  b   free                 CET\n";
    let vmstat = format!("{header}{}", lines(" 1  0  900@ 2026-01-01 00:00:0@"));
    let repeated = vmstat.replace(" 1  0  9003", &format!("{header} 1  0  9003"));
    for text in [&vmstat, &repeated] {
        assert_reads(text, &[("r", 1.0), ("b", 0.0), ("free", 9005.0)], "date=time time=time");
    }
    assert!(read(&format!("{vmstat} 1  0  90")).warnings[0].contains("last line, 9, is cut short"));

    let collectl =
        format!("# HZ: 100 x\n#Date Time [CPU]User% [MEM]Free\n{}", lines("20260101 00:00:0@ @ 7"));
    for text in [collectl.replace(' ', ","), collectl] {
        assert_reads(&text, &[("[CPU]User%", 5.0), ("[MEM]Free", 7.0)], "Date=time Time=time");
    }
    let pmrep = format!(
        "      k.a.load  m.u.used\n   1 minute  vda\n         Kbyte\n{}",
        lines("00:00:0@  0.@  N/A")
    );
    assert_reads(&pmrep, &[("k.a.load", 0.5)], "time=time m.u.used=empty");
}

#[test]
fn dstat_names_columns_in_two_rows_and_appends_its_runs() {
    let top = "\"Dstat 0.8.0 CSV output\"\n\"Cmdline:\",\"dstat -tdn\",,,,\"Date:\",\"01 Jan 2026 00:00:00 UTC\"\n\
               \"system\",\"dsk/sda\",\"dsk/sdb\",\n\"time\",\"read\",\"read\",\"writ\"\n";
    let once = format!("{top}{}", lines("01-01 00:00:0@,1,2,@"));
    for text in [once.replace("01-01 00:00:03", &format!("\n\n{top}01-01 00:00:03")), once] {
        assert_reads(
            &text,
            &[("dsk/sda:read", 1.0), ("dsk/sdb:read", 2.0), ("dsk/sdb:writ", 5.0)],
            "time=time",
        );
    }
}

#[test]
fn nvidia_smi_has_units_and_a_row_for_each_gpu() {
    let header = "timestamp, name, index, pstate, memory.used [MiB], fan.speed [%]\n";
    let rows = lines(
        "2026/01/01 00:00:0@.10@, H100, 0, P0, 1@ MiB, [N/A]\n2026/01/01 00:00:0@.112, H100, 1, P@, 2@ MiB, [N/A]",
    );
    let text = format!("{header}{rows}");
    let fans = "fan.speed [%][index=0]=empty fan.speed [%][index=1]=empty";
    let metrics = [("memory.used [MiB][index=0]", 15.0), ("memory.used [MiB][index=1]", 25.0)];
    let left_out = fans.replacen("fan", "timestamp=time index=device name=text pstate=text fan", 1);
    assert_reads(&text, &metrics, &left_out);
    assert_eq!(read_two(&text, &text.replace(" MiB,", ",")).unwrap().moments, read(&text).moments);

    let without_times: String =
        text.lines().map(|line| line.split_once(", ").unwrap().1.to_owned() + "\n").collect();
    let without_index = text.replace(" index,", "").replace("H100, 0,", "H100,").replace("H100, 1,", "H100,");
    for other in [without_times, without_index] {
        assert_eq!(read(&other).moments, read(&text).moments, "{other}");
    }
}

#[test]
fn grafana_changes_a_column_s_unit_from_row_to_row() {
    let text = format!(
        "\u{feff}sep=,\r\n\"Time\",\"used\",\"wait\",\"busy\"\r\n{}",
        lines("2026-01-01 00:00:0@,512 MiB,250 ms,@%")
    )
    .replace("05,512 MiB,250 ms", "05,1.50 GiB,2 s");
    assert_reads(&text, &[("used", 1.5 * 1024f64.powi(3)), ("wait", 2.0), ("busy", 5.0)], "Time=time");
    assert_eq!(read(&text).moments[0], [512.0 * 1024f64.powi(2), 0.25, 0.0]);
    assert!(read_two(&text, &text.replace('%', "")).unwrap_err().contains("\"busy\" is in plain numbers"));
    assert!(
        read_two(&text, &text.replace("2 s", "2 W")).unwrap_err().contains("line 8: cannot read \"2 W\"")
    );
}

#[test]
fn influxdb_and_telegraf_have_a_row_for_each_series() {
    let annotations = "#group,false,false,false,false,true,true,true\n#datatype,string,long,dateTime:RFC3339,double,string,string,string\n\
                       #default,_result,,,,,,\n,result,table,_time,_value,_field,_measurement,host\n";
    let series = |table, value, field, host| {
        lines(&format!(",,{table},2026-01-01T00:00:0@Z,{value}@,{field},mem,{host}"))
    };
    let text = [
        annotations,
        &series(0, 1, "free", "a"),
        &series(1, 2, "free", "b"),
        "\n",
        annotations,
        &series(2, 3, "used", "a"),
    ];
    assert_reads(
        &text.concat(),
        &[("mem.free[host=a]", 15.0), ("mem.free[host=b]", 25.0), ("mem.used[host=a]", 35.0)],
        "result=bookkeeping table=bookkeeping _time=time _field=device _measurement=device host=device",
    );
    let telegraf = format!(
        "timestamp,measurement,cpu,idle\n{}",
        lines("176722560@000,cpu,cpu0,1@\n176722560@000,cpu,cpu1,2@")
    );
    assert_reads(
        &telegraf,
        &[("idle[cpu=cpu0]", 15.0), ("idle[cpu=cpu1]", 25.0)],
        "timestamp=time cpu=device measurement=text",
    );
    let mixed = format!("{telegraf}1767225606000,mem,7\n");
    assert!(read_two(&mixed, &mixed).unwrap_err().contains("a file for each measurement"));
}

#[test]
fn prometheus_answers_with_series_that_need_not_begin_together() {
    let series = |cpu: u32, from: usize| {
        let values: Vec<_> =
            (from..MOMENTS).map(|at| (1_767_225_600 + 15 * at, format!("{cpu}.{at}"))).collect();
        serde_json::json!({"metric": {"__name__": "busy", "cpu": cpu.to_string(), "job": "node"}, "values": values})
    };
    let answer = serde_json::json!({"status": "success", "data": {"resultType": "matrix", "result": [series(0, 2), series(1, 0)]}});
    let text = answer.to_string();
    assert_reads(
        &text,
        &[("busy[cpu=0]", 0.5), ("busy[cpu=1]", 1.5)],
        "time=time __name__=device cpu=device job=text",
    );
    let tables = read(&text);
    assert!(tables.moments[0][0].is_nan() && tables.rows.len() == MOMENTS);
    assert_eq!(tables.times.unwrap()[1], "1767225615");
    assert!(read_two("{\"status\":\"error\"}", &text).unwrap_err().contains("query_range"));
}

#[test]
fn every_column_that_is_no_input_is_named() {
    let pandas = format!(",Unnamed: 0,ts,ok,load,gone,label\n{}", lines("@,@,176722560@,True,0.@,,0"));
    let left_out = "column 1=row_number Unnamed: 0=row_number ts=time label=label ok=text gone=empty";
    assert_reads(&pandas, &[("load", 0.5)], left_out);
    assert_reads(&format!(",0,1\n{}", lines("@,0.@,7")), &[("0", 0.5), ("1", 7.0)], "column 1=row_number");
    let pmrep = format!("Time,\"a-1 minute\",\"b\"\n{}", lines("2026-01-01 00:00:0@,0.@,2"))
        .replace("00,0.0,2", "00,,");
    assert_reads(&pmrep, &[("a-1 minute", 0.5), ("b", 2.0)], "Time=time");

    let long = |rows| format!("time,card,load,new\n{}", lines(rows));
    let tables = read_two(&long("@,0,1.@,\n@,1,2.@,"), &long("@,1,2.@,3\n@,2,1.@,3")).unwrap();
    assert_eq!(tables.metrics, ["load[card=1]"]);
    assert!(dropped(&tables).contains("load[card=0]=not_in_table load[card=2]=not_in_baseline"));
}

#[test]
fn a_table_is_long_only_if_its_devices_share_moments() {
    let hosts = format!("time,host,cpu\n{}{}", lines("1767225@00,a,1@"), lines("1767225@40,b,2@"));
    assert_reads(&hosts, &[("cpu[host=a]", 15.0), ("cpu[host=b]", 25.0)], "time=time host=device");
    let one = format!("time,host,cpu\n{}", lines("@,a,1@"));
    assert!(read_two(&one, &hosts).unwrap_err().contains("it has rows for devices"));

    let warning = |text: String| {
        let tables = read(&text);
        assert_eq!((tables.metrics.len(), tables.moments.len()), (1, 2 * MOMENTS), "{text}");
        tables.warnings.first().cloned().unwrap_or_default()
    };
    assert_eq!(warning(format!("time,shift,cpu\n{}", lines("@0,day,0\n@5,night,1"))), "");
    assert!(
        warning(format!("time,load\n{}", lines("1 Jan 2026 00:0@,1@\n1 Jan 2026 00:0@,2@")))
            .contains("same time")
    );
    assert!(
        warning(format!("host,load\n{}{}", lines("a,@"), lines("b,@")))
            .contains("\"host\" has several values")
    );
    assert!(warning(format!("gpu\n{}", lines("0\n1"))).contains("\"gpu\" has several values"));
    assert!(warning(format!("time,load\n{}{}", lines("1@,@"), lines("@,@"))).contains("goes back at line 8"));
}

#[test]
fn a_table_with_the_newest_row_first_is_read_in_order_of_time() {
    let tables = read("time,load\n46023.75,3\n46023.5,2\n46023.25,1\n");
    assert_eq!((tables.moments, tables.rows[0].moment), (vec![vec![1.0], vec![2.0], vec![3.0]], 2));
}

#[test]
fn sars_summary_is_no_sample_and_pidstats_numbers_of_things_are_no_metrics() {
    let text = format!("10:00:00 MBfsfree %fsused\n{}Summary: 99 9.00\n", lines("10:00:1@ 1@ 2.5@"));
    assert_reads(&text, &[("MBfsfree", 15.0), ("%fsused", 2.55)], "time=time");

    let tables = read(&format!("10:00:00 UID PID %CPU CPU Command\n{}", lines("10:00:1@ 0 71 9@.00 @ lmp")));
    assert_eq!(tables.moments.last().unwrap(), &[95.0], "{:?}", tables.metrics);
}
