//! Streams that a real network gives only by chance.

use pltrace_monitor::{Event, Input, Spec, Time};

use super::{Merge, Rules};
use crate::hosts::roster::Origin;
use crate::hosts::window::{Outlet, State, Window};
use crate::hosts::wire::{self, Header, Plain, Record};

const RULES: Rules = Rules { terms: [0; 16], max_skew: at(5), silence: at(2000), forget: at(5000) };

const fn at(milliseconds: i64) -> Time {
    Time::from_nanos(milliseconds * 1_000_000)
}

/// What the server has stored: the host, the time and the batch.
#[derive(Default)]
struct Stream(Vec<(&'static str, Time, Vec<u8>)>, std::collections::HashMap<&'static str, Header>);

#[derive(Default)]
struct Seen(Vec<String>);

fn spec() -> Spec {
    Spec::parse("events { use(int key); } foreach (key) { state { int uses; } rules { use -> uses++; } }")
        .unwrap()
}

impl Stream {
    /// Each event is a time and a key. The host's clock is `ahead` of the server's.
    fn add(
        &mut self,
        host: &'static str,
        (watermark, ahead): (i64, i64),
        events: &[(i64, i64)],
    ) -> &mut Self {
        let header = self.1.entry(host).or_insert(Header { life: at(1), ..Header::default() });
        (header.watermark, header.events) = (at(watermark), events.len() as u64);
        let (mut bytes, mut last) = (wire::encode(&(RULES.terms, &*header)), header.start);
        for &(time, key) in events {
            let record = Record::Event {
                index: spec().event("use").unwrap().id.index(),
                pid: 1,
                tid: 1,
                ticket: None,
            };
            wire::append(
                &mut bytes,
                &(
                    (at(time).nanos - std::mem::replace(&mut last, at(time)).nanos) as u64,
                    record,
                    Plain::Int(key),
                ),
            );
        }
        header.round_trip = Some((header.number, at(watermark), at(watermark + 1)));
        (header.number, header.events_before, header.start) =
            (header.number + 1, header.events_before + header.events, header.watermark);
        self.0.push((host, at(watermark - ahead), bytes));
        self
    }

    /// However often it is checkpointed, and whenever it is drained, the result must be the same.
    fn read(&self) -> Vec<String> {
        let read = |is_eager: bool| {
            let (mut merge, mut window, mut seen) =
                (Merge::default(), Window::new(&spec(), RULES.max_skew, State::default()), Seen::default());
            for (host, stored, bytes) in &self.0 {
                merge.add(host, *stored, bytes.clone().into(), &RULES);
                if is_eager {
                    window.release(&mut merge, &mut seen);
                    let state;
                    (merge, state) = postcard::from_bytes(&wire::encode(&(&merge, &window.state))).unwrap();
                    window = Window::new(&spec(), RULES.max_skew, state);
                }
            }
            window.release(&mut merge, &mut seen);
            seen.0.dedup_by(|left, right| left == right && left == "gap");
            seen.0
        };
        assert_eq!(read(true), read(false));
        read(true)
    }
}

impl Outlet for Seen {
    fn foresee(&mut self, _: &Event) {}

    fn event(&mut self, event: Event, _: Option<u64>, _: &mut Merge) -> bool {
        self.0.push(format!(
            "{}{}",
            event.stamp.time.nanos / 1_000_000,
            if Origin::of(event.stamp).is_unordered { "?" } else { "" }
        ));
        true
    }

    fn other(&mut self, input: Input) {
        if let Input::Gap(_, lost) = input {
            self.0.push(lost.filter(|&lost| lost > 0).map_or("gap".into(), |lost| format!("lost {lost}")));
        }
    }

    fn warning(&mut self, warning: &str) {
        self.0.push(warning.split([',', ';']).next().unwrap().into());
    }

    fn next_deadline(&self) -> Option<Time> {
        None
    }
}

fn two_hosts() -> Stream {
    let mut stream = Stream::default();
    stream.add("a", (1, 0), &[]).add("b", (2, 0), &[]);
    stream
}

#[test]
fn only_events_that_are_close_and_share_a_key_are_unordered() {
    let mut stream = two_hosts();
    stream.add("a", (100, 0), &[(10, 1), (20, 2), (21, 2), (40, 3), (99, 4)]).add(
        "b",
        (100, 0),
        &[(14, 1), (22, 9), (46, 3)],
    );
    assert_eq!(stream.read(), ["10?", "14?", "20", "21", "22", "40", "46"]);
}

#[test]
fn a_batch_that_comes_twice_counts_once_and_one_that_is_gone_is_counted() {
    let mut stream = two_hosts();
    stream.add("a", (100, 0), &[(10, 1)]);
    stream.0.push(stream.0[2].clone());
    stream.add("a", (200, 0), &[(110, 1), (120, 1)]).0.pop();
    stream.add("a", (300, 0), &[(210, 1)]).add("b", (300, 0), &[(150, 2), (170, 2)]);
    assert_eq!(
        stream.read(),
        [
            "10",
            "gap",
            "host a: some of its batches were never read",
            "gap",
            "150",
            "gap",
            "170",
            "gap",
            "lost 2",
            "210"
        ]
    );
}

#[test]
fn a_silent_host_is_left_behind_and_then_forgotten() {
    let mut stream = two_hosts();
    (1..8).for_each(|second| {
        _ = stream.add("a", (1000 * second, 0), &[(1000 * second - 500, 1)][..usize::from(second % 6 == 1)])
    });
    let silent = [
        "host b: it is silent or far behind",
        "violations are only suspect while host b is silent",
        "gap",
        "500",
    ];
    assert_eq!(stream.read(), [&silent[..], &["host b: it has not come back", "gap", "6500"]].concat());
}

#[test]
fn a_pause_of_the_server_makes_no_host_silent() {
    let mut stream = two_hosts();
    stream.add("a", (60_000, 0), &[(20, 1)]).add("b", (60_001, 0), &[(10, 1)]);
    assert_eq!(stream.read(), ["10", "20"]);
}

#[test]
fn clocks_that_differ_by_more_than_the_bound_are_found() {
    let mut stream = two_hosts();
    (1..5).for_each(|turn| {
        _ = stream.add("a", (200 * turn, 0), &[(700, 1)][..usize::from(turn == 4)]).add(
            "b",
            (200 * turn + 50, 50),
            &[],
        )
    });
    let seen = stream.read();
    assert!(
        seen[0].starts_with("the clock of b is at least 0.049 s ahead of that of a")
            && seen.ends_with(&["gap".into(), "700".into()]),
        "{seen:?}"
    );
}

#[test]
fn stamps_that_stay_ahead_of_a_corrected_clock_are_not_trusted() {
    let mut stream = two_hosts();
    for turn in 1..5 {
        stream.add("a", (200 * turn, 0), &[(700, 1)][..usize::from(turn == 4)]).add(
            "b",
            (1500, 1500 - 200 * turn),
            &[],
        );
        stream.1.get_mut("b").unwrap().round_trip = Some((turn as u64, at(200 * turn), at(200 * turn + 1)));
    }
    assert!(stream.read().ends_with(&["gap".into(), "700".into()]), "{:?}", stream.read());
}

#[test]
fn two_tracers_with_one_name_are_found() {
    let (mut stream, mut twin) = (two_hosts(), Stream::default());
    twin.1.insert("b", Header { life: at(150), start: at(150), ..Header::default() });
    for turn in 1..20 {
        stream.add("a", (200 * turn, 0), &[]).add("b", (200 * turn, 0), &[]);
        stream.0.extend(twin.add("b", (200 * turn + 50, 0), &[]).0.pop());
    }
    assert_eq!(stream.read(), ["host b: its tracer has started again", "host b: two tracers have this name"]);
}

#[test]
fn a_clock_that_is_far_ahead_takes_no_other_host_with_it() {
    let mut stream = Stream::default();
    stream.add("b", (900_000, 899_999), &[]).add("a", (100, 0), &[(10, 1)]);
    let seen = stream.read();
    assert!(
        seen[0] == "host b: its clock is far ahead of the server's" && seen.contains(&"10".into()),
        "{seen:?}"
    );
}

#[test]
fn no_damaged_batch_stops_the_monitor() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut stream = two_hosts();
        let bytes = &mut stream.add("a", (100, 0), &[(10, 1), (20, 2), (30, 3)]).0[2].2;
        let position = random.usize(..bytes.len());
        bytes[position] = random.u8(..);
        (1..9).for_each(|second| {
            _ = stream.add("b", (1000 * second, 0), &[(7500, 1)][..usize::from(second == 8)])
        });
        assert!(stream.read().contains(&"7500".into()));
    }
}
