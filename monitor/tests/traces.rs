//! Traces as people save them give the same events, or a message that names the cause.

use std::io::Read;

use pltrace_monitor::trace::{Format, Recorder, Trace, TraceOptions};
use pltrace_monitor::{
    Ending, Event, Input, Object, Process, Spec, Stamp, Time, Unreadable, Value, text_from_bytes,
};

const SPEC: &str = "events { pay(string user, int sum); note(what); tick(); }";

/// Gives one byte at a time, as a slow pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(&mut buffer[..1])
    }
}

fn inputs_of(spec: &Spec, reader: impl Read, options: &TraceOptions) -> Result<Vec<String>, String> {
    let (mut trace, mut inputs) =
        (Trace::new(spec, reader, options).map_err(|error| error.to_string())?, Vec::new());
    while let Some(batch) = trace.next_batch().map_err(|error| error.to_string())? {
        inputs.extend(batch.warnings().map(String::from));
        inputs.extend(batch.inputs().filter_map(|input| match input {
            Input::Event(Event { id, arguments, stamp }) => {
                Some(format!("{} {}{arguments:?}", stamp.time, spec.event_type(id).name))
            }
            Input::Undeclared(_) => Some("undeclared".into()),
            Input::Gap(_, lost) => Some(format!("gap {lost:?}")),
            Input::Time(_) | Input::Death(..) | Input::Point(..) | Input::Answer(..) => None,
        }));
    }
    Ok(inputs)
}

fn read_with(
    spec: &str,
    text: impl AsRef<[u8]>,
    options: impl Into<TraceOptions>,
) -> Result<Vec<String>, String> {
    let (spec, options) = (Spec::parse(spec).unwrap(), options.into());
    let whole = inputs_of(&spec, text.as_ref(), &options);
    assert_eq!(whole, inputs_of(&spec, Trickle(text.as_ref()), &options));
    whole
}

fn read(text: &str, format: Format) -> Vec<String> {
    read_with(SPEC, text, format).unwrap()
}

#[test]
fn csv_in_any_dress_is_the_same_trace() {
    let expected = ["0 tick[]", r#"0 pay[Text("ann"), Int(7)]"#, "undeclared", "0 note[Int(5)]"];
    for text in [
        "tick\npay,ann,7\nother,1\nnote,5\n",
        "\u{feff}tick\r\npay,ann,7\r\nother,1\r\nnote,5",
        "tick\rpay,ann,7\rother,1\rnote,5\r",
        "\n\ntick,,\n,,\npay,ann,7,extra\n\n  \nother,1,\nnote,5,\n",
        "\"tick\"\n\"pay\",\"ann\",\"7\"\n\"other\",\"1\"\n\"note\",\"5\"\n",
        "tick \n pay , \"ann\" ,\u{a0}7\nother, 1\nnote, 5\n",
        "sep=;\ntick\npay;ann;7.0\nother;1\nnote;5\n",
        "# made by hand\ntick\npay\tann\t7\nother\t1\nnote\t5\n",
        "event,user,sum,what\ntick,,,\npay,ann,7,\nother,,,1\nnote,,,5\n",
        "Payments, January\n\n What ;SUM;Event;User\n;;tick\n;7;pay;ann\n What ;SUM;Event;User\n1;;other\n5;;note\n",
    ] {
        assert_eq!(read(text, Format::Csv), expected, "{text:?}");
    }
    assert_eq!(
        read("note,\"a,\"\"b\"\"\r\nc\"\ntick", Format::Csv),
        [r#"0 note[Text("a,\"b\"\nc")]"#, "0 tick[]"]
    );
}

#[test]
fn json_in_any_dress_is_the_same_trace() {
    for text in [
        r#"{"event":"pay","time":2.5,"user":"ann","sum":7}"#,
        "\u{feff}\r\n{\"event\": \"pay\", \"time\": 25e-1, \"user\": \"ann\", \"sum\": 7}\r\n\r\n",
        r#"  { "sum" : "7", "more": {"a": [1]}, "USER": "\u0061nn", "Event": "pay", "Time": "1970-01-01T01:00:02.5+01:00" }  "#,
    ] {
        assert_eq!(read(text, Format::JsonLines), [r#"2.5 pay[Text("ann"), Int(7)]"#], "{text:?}");
    }
    let renamed =
        TraceOptions { event_field: "msg".into(), time_field: Some("ts".into()), ..Format::JsonLines.into() };
    assert_eq!(
        read_with(SPEC, "{\"msg\":\"tick\",\"ts\":3}\n{\"msg\":\"tick\"}", renamed).unwrap(),
        ["3 tick[]", "3 tick[]"]
    );
}

#[test]
fn a_monpoly_log_has_an_event_for_each_tuple() {
    let expected =
        [r#"12 pay[Text("ann"), Int(7)]"#, r#"12 pay[Text("b,\")b"), Int(9)]"#, "undeclared", "15 tick[]"];
    assert_eq!(
        read("# a log\n@12 pay(ann, 7)\n (\"b,\\\")b\",\n9) other(1);\n@13 @15 tick()", Format::MonPoly),
        expected
    );
    let spec = Spec::parse("events { e(x); } rules { e -> violation($point); }").unwrap();
    let (_, violations) = Trace::new(&spec, &b"@1 e(1)(2) @1 @2 e(3)"[..], &Format::MonPoly.into())
        .unwrap()
        .check(Vec::new())
        .unwrap();
    assert_eq!(violations.iter().map(|violation| &*violation.message).collect::<Vec<_>>(), ["1", "1", "3"]);
}

#[test]
fn a_value_takes_its_declared_or_inferred_type() {
    let spec = r#"events { e(a, b, c, d, float f, g); key(string k); } upon (key(g)) { rules { e \ b == "7" && c > 1 && d -> Done; } }"#;
    let cells = read_with(spec, "e,7,7,1.5,TRUE,2,7\ne,007,x,-2,0,1e3,x", Format::Csv).unwrap();
    assert_eq!(cells[0], r#"0 e[Int(7), Text("7"), Float(1.5), Boolean(true), Float(2.0), Text("7")]"#);
    assert_eq!(cells[1], r#"0 e[Text("007"), Text("x"), Int(-2), Int(0), Float(1000.0), Text("x")]"#);
    let fields = "events { e(card); } rules { e \\ card.owner.ids[1] == 5 -> Done; }";
    for text in
        [r#"{"event":"e","card":{"owner":{"ids":[4,5]}}}"#, r#"{"event":"e","card":1,"card.owner.ids[1]":5}"#]
    {
        assert!(read_with(fields, text, Format::JsonLines).unwrap()[0].ends_with("Int(5)]"), "{text}");
    }
}

#[test]
fn a_time_in_a_parameter_is_as_exact_as_the_stamp() {
    let spec =
        Spec::parse(r"events { e(float due); } rules { e \ $time - due != 100ms -> violation(); }").unwrap();
    let trace = br#"{"event":"e","due":1700000000.123,"time":1700000000.223}"#;
    assert_eq!(
        Trace::new(&spec, &trace[..], &Format::JsonLines.into())
            .unwrap()
            .check(Vec::new())
            .unwrap()
            .0
            .violations,
        0
    );
}

#[test]
fn a_value_that_looks_like_a_header_is_not_one() {
    assert_eq!(
        read("boot,1\nsubscribe,event\nnote,2", Format::Csv),
        ["undeclared", "undeclared", "0 note[Int(2)]"]
    );
}

#[test]
fn a_parameter_called_pid_or_time_takes_any_value() {
    let inputs = read_with(
        "events { e(pid, time); }",
        r#"{"event":"e","pid":"web","time":"noon"}"#,
        Format::JsonLines,
    );
    assert_eq!(inputs.unwrap(), [r#"0 e[Text("web"), Text("noon")]"#]);
}

#[test]
fn dates_have_one_reading_or_are_refused() {
    let at = |time: &str| {
        read_with(SPEC, format!("event;time\ntick;{time}"), Format::Csv).map(|inputs| inputs.concat())
    };
    for time in [
        "2027-01-02T03:04:05Z",
        "2027-01-02 04:04:05+01:00",
        "2027-01-02 03:04:05",
        "2027/01/02 03:04:05 UTC",
        "Sat, 2 Jan 2027 03:04:05 +0000",
    ] {
        assert_eq!(at(time).unwrap(), "1798859045 tick[]", "{time}");
    }
    for (time, cause) in
        [("01/02/2027", "starts with its year"), ("1798859045000", "milliseconds"), ("1,5", "decimal point")]
    {
        assert!(at(time).unwrap_err().contains(cause), "{time}");
    }
}

#[test]
fn a_bad_trace_names_its_line_and_cause() {
    for (format, text, expected) in [
        (Format::Csv, "tick\r\n\r\npay,ann,x", "line 3: field `sum` of `pay` must be an int, but is `x`"),
        (Format::Csv, "pay,ann,,", "line 1: field `sum` of `pay` is missing"),
        (Format::Csv, "pay,ann,\"1,234\"", "no grouping"),
        (Format::Csv, "event,user\npay,ann", "line 2: `pay` needs a column `sum`"),
        (
            Format::Csv,
            "note,1\nnote,\"open\ntick\n",
            "line 2: a quote or a bracket that opens here is never closed",
        ),
        (
            Format::Csv,
            "note,\"open\ntick\nnote,\"b\"\n",
            "line 3: a quote that opens on an earlier line is not closed",
        ),
        (Format::Csv, "note,1\nnote;2", "line 2: earlier lines separate their cells with ','"),
        (Format::Csv, "t\0i\0c\0k\0", "not UTF-8"),
        (Format::JsonLines, "{\"event\":\"tick\"}\n{\"event\":\"tick\"", "line 2: not valid JSON"),
        (Format::JsonLines, "[{\"event\":\"tick\"}]", "this is an array"),
        (Format::JsonLines, "{\"name\":\"tick\"}", "--event-field"),
        (
            Format::JsonLines,
            "{\"event\":\"pay\",\"user\":1,\"sum\":null}",
            "field `sum` of `pay` must be an int",
        ),
        (Format::JsonLines, "{\"$recording\":99,\"joinedLate\":false}", "format version 99"),
        (Format::MonPoly, "pay(ann, 1)", "line 1: a MonPoly log starts with a time"),
    ] {
        let error = read_with(SPEC, text, format).unwrap_err();
        assert!(error.contains(expected), "{text:?}: {error}");
    }
    let endless = inputs_of(&Spec::parse(SPEC).unwrap(), std::io::repeat(b'x'), &Format::Csv.into());
    assert_eq!(endless.unwrap_err(), "line 1: it is longer than 16 MiB");
    assert!(read("tick\nTick", Format::Csv).iter().any(|input| input.contains("the spec spells it `tick`")));
}

#[test]
fn a_recording_keeps_every_value_and_notices_being_cut_off() {
    let spec = Spec::parse("events { e(event, time, pid, tid, a, b, c); }").unwrap();
    let object = Object { address: u64::MAX, process: Process { pid: 4, host: 1, epoch: 2 } };
    let arguments = [
        "x".into(),
        2.0.into(),
        u64::MAX.into(),
        Value::Null,
        object.into(),
        Value::Text(text_from_bytes(b"\"\xff\n")),
        Value::Unreadable(Unreadable::TooLong),
    ];
    let (mut bytes, time) = (Vec::new(), Time::from_nanos(1_798_859_045_000_000_001));
    let mut recorder = Recorder::new(&mut bytes, &spec, true).unwrap();
    recorder
        .record(&Input::Event(Event {
            id: spec.event("e").unwrap().id,
            arguments: &arguments,
            stamp: Stamp { time, pid: 4, tid: 5 },
        }))
        .unwrap();
    recorder.record(&Input::Gap(time, Some(3))).unwrap();
    recorder.finish(Ending::Complete, time).unwrap();

    let (options, recorded) =
        (Format::JsonLines.into(), [format!("{time} e{arguments:?}"), "gap Some(3)".into()]);
    assert_eq!(inputs_of(&spec, &bytes[..], &options).unwrap(), recorded);
    assert!(Trace::new(&spec, &bytes[..], &options).unwrap().joined_late());
    let cut = inputs_of(&spec, Trickle(&bytes[..bytes.len() - 9]), &options).unwrap();
    assert_eq!(cut[2..], ["the recording breaks off before its end", "gap None"]);
}
