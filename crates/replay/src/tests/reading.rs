use serde_json::json;

use super::*;

const CLEAN: &str = "queued_at,duration_seconds\n0,90\n60,1200\n60,7\n3600,30.5\n";

fn jobs_of(text: &str) -> Vec<TracedJob> {
    read(text.as_bytes(), Some(MONDAY)).unwrap_or_else(|error| panic!("{error}, in {text:?}")).jobs().to_vec()
}

#[track_caller]
fn assert_refused(text: &str, parts: &[&str]) {
    let error = read(text.as_bytes(), None).unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn a_sheet_reads_the_same_however_it_was_saved() {
    let clean = jobs_of(CLEAN);
    assert_eq!((clean.len(), &clean[3]), (4, &TracedJob::new(MONDAY + HOUR, 30_500)));
    let saved = [
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace('\n', "\r"),
        format!("[job],{}", CLEAN.replace('\n', "\n,")),
        CLEAN.replace(',', ";").replace('.', ","),
        format!("sep=;\n{}", CLEAN.replace(',', ";")),
        CLEAN.replace(',', "\t"),
        format!("\n,\n{},,\n", CLEAN.replace('\n', "\n\n , \n")),
        "Job; Duration Seconds ;a,b,c,d;\"QUEUED_AT\"\n\"x;\ny\";30,50;;3,6E+03\n;7;;60\n;1200;;60\n5\" disk;\"90\";;0;more".into(),
        "queued_at,duration_seconds\n1799020800,0:01:30\n1799020860000,00:20:00\n1799020860,7\n1799024400,0:00:30.5".into(),
        "duration,queued_at\n90,2027-01-04T00:00:00Z\n1200,2027-01-04 02:01:00 +02\n7,2027/01/04 00:01\n30.5,2027-01-04 01:00:00 UTC".into(),
        "queued_at,started_at,finished_at\n0,5,95\n60,60,1260\n60,61,68\n61,,\n3600,3600,3630.5".into(),
    ];
    saved.iter().for_each(|text| assert_eq!(jobs_of(text), clean, "{text:?}"));
    let utf_16: Vec<_> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&utf_16, Some(MONDAY)).unwrap().jobs(), clean);
    let latin = read(b"note,queued_at,duration_seconds\n\xe4,0,90", Some(MONDAY));
    assert_eq!(latin.unwrap().jobs(), &clean[..1]);
}

#[test]
fn only_an_origin_or_timestamps_date_a_trace() {
    let is_dated = |text: &str, origin| read(text.as_bytes(), origin).unwrap().is_dated;
    let stamped = "queued_at,duration_seconds\n2027-01-04T00:00:00Z,1";
    assert_eq!([is_dated(CLEAN, None), is_dated(CLEAN, Some(MONDAY)), is_dated(stamped, None)], [false, true, true]);
}

#[test]
fn a_mistake_is_named_with_its_row() {
    let rows = [
        ("5,soon", r#"duration_seconds "soon" is not a number"#),
        ("5,-1", "is negative"),
        ("5", r#"duration_seconds "" is empty"#),
        (",5", r#"queued_at "" is empty"#),
        ("NaN,5", "neither seconds nor a timestamp"),
        ("1e300,5", "too large"),
        ("5,1e300", "limit of 31 days"),
        ("\"1,234\",5", "thousands separator"),
        ("04/01/2027 10:00,5", "with the year first"),
        ("2027-01-04T00:00:00Z,5", "not like the rows above"),
        ("5,5,\"a note\n6,6", "never closes"),
        ("5,5,\"a note\n6,6,\n7,7,\"another", "takes in the rows below"),
        ("5,1,234", "more cells than the header"),
        ("1.75729E+09,5", "has been rounded"),
    ];
    for (row, cause) in rows {
        for ending in ["\n", "\r\n", "\r"] {
            assert_refused(&format!("{CLEAN}\n{row}\n").replace('\n', ending), &["row 7: ", cause]);
        }
    }
    for grouped in ["0;90\n60;1.234", "0;90\n60;1,234", "0;90\n3.600;7"] {
        assert_refused(&format!("queued_at;duration\n{grouped}"), &["row 3: ", "thousands separator"]);
    }
    assert_eq!(jobs_of("queued_at;duration\n0;1,234\n0;2,5")[0].duration, 1234);
    assert_refused("queued_at,duration\n45908,5\n45908.07,5", &["row 3: ", "count of days"]);
    assert_refused("0,90\n60,7", &["row 1: ", "no column queued_at"]);
    assert_refused("queued_at;length\n0;1", &["no column duration_seconds", "queued_at, length"]);
    assert_refused("queued_at,duration_seconds,queued_at\n0,1,2", &["two columns are named queued_at"]);
    assert_refused("queued_at,duration_seconds\n", &["no job"]);
    assert_refused(" \n", &["empty"]);
    assert_refused("PK\x03\x04", &["save it as CSV"]);
}

#[test]
fn the_limits_are_stated_and_a_part_within_them_can_be_chosen() {
    let error = Trace::new(vec![TracedJob::new(0, 1); MOST_JOBS + 1], true, Vec::new()).unwrap_err();
    assert!(error.0.contains("limit of 1000000 jobs"));
    let trace = Trace::new(jobs(&[(0, 1), (800 * 86_400, 1)]), true, Vec::new()).unwrap();
    assert!(trace.clone().select(|_| true).unwrap_err().0.contains("limit of 731 days"));
    assert!(trace.clone().select(|_| false).unwrap_err().0.contains("from 2027-01-04T00:00:00Z"));
    assert_eq!(trace.select(|job| job.queued_at > MONDAY).unwrap().jobs().len(), 1);
}

#[test]
fn gitlabs_pages_read_alike_however_they_are_joined() {
    let job = |id: u64| {
        json!({
            "id": id, "created_at": "2027-01-03T23:00:00.000Z", "started_at": format!("2027-01-04T02:0{id}:10.000+02:00"),
            "finished_at": "2027-01-04T00:09:00.000Z", "duration": 90.5, "queued_duration": 10.0, "name": "a ][ b",
            "pipeline": { "project_id": 7 }, "runner": { "description": "First" }, "commit": { "message": "Fix" },
        })
    };
    let skipped = json!({ "id": 9, "created_at": "2027-01-04T00:00:00Z", "started_at": null, "runner": null });
    let entries = [job(2), job(1), job(1), skipped, job(0)];
    let pages = [json!(entries[..2]), json!(entries[2..]), json!([])];
    let expected = [0, 60, 120].map(|at| TracedJob {
        project: 7,
        pool: Some("First".into()),
        ..TracedJob::new(MONDAY + at * SECOND, 90_500)
    });
    let texts = [
        pages.each_ref().map(ToString::to_string).concat(),
        format!("\u{feff}{}", pages.map(|page| format!("{page:#}\r\n")).concat()),
        json!(entries).to_string(),
        entries.map(|entry| format!("{entry}\n")).concat(),
    ];
    for text in &texts {
        let trace = read(text.as_bytes(), None).unwrap();
        assert_eq!((trace.jobs(), trace.notes.len()), (&expected[..], 2), "{text}");
    }
    let old_server = read(texts[0].replace("queued_duration", "other").as_bytes(), None).unwrap();
    assert!(old_server.jobs()[0].queued_at == MONDAY - HOUR && old_server.notes[2].contains("too early: 3"));

    assert_refused(&texts[0][..texts[0].len() - 9], &["line 1, column", "cut short"]);
    assert_refused(&texts[3].replace("02:00:10", "noon"), &["line 5, column"]);
    assert_refused(r#"[]{"message":"401 Unauthorized"}"#, &["refusal", "401 Unauthorized"]);
    assert_refused(r#"[{"id":4}]"#, &["job 4 has no created_at", "glab api --paginate"]);
    for year in ["1969", "4054", "+262142"] {
        assert_refused(&texts[2].replace("2027", year), &["job 2 was not queued between 1970 and 2243"]);
    }
    assert_refused("[1]", &["expected a job"]);
}
