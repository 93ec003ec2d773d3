//! What a profile measures, and advises.

use pltrace_monitor::profile::{Profile, Side};
use pltrace_monitor::{Spec, Time};

const OBJECT: &str = r#"{"$object":{"address":1,"pid":1,"host":0,"epoch":0}}"#;

/// Of 30 payments, every third is checked. Gives the advice for both conditions, and the program's microseconds now and then.
fn advice(pattern: &str, condition: &str, check_nanos: u64) -> ([Side; 2], [u64; 2]) {
    let spec = Spec::parse(&format!(
        "events {{ login(user); pay(user, cents) = {{ {pattern} }} }}
        conditions {{ systemSide {{ isKnown(user) = {{ known(user) }} isOdd(cents) = {{ odd(cents) }} }} isCostly(int cents) = c {{ cents > 9 }} }}
        upon (login(user)) {{ state {{ int paid; }} rules {{ pay \\ {condition} -> deny(0); pay -> paid++; }} }}"
    ));
    let payment = |number: u32| {
        let known =
            format!(r#"{{"$asked":"known(user)","cpuNanos":1000,"answer":{}}}"#, !number.is_multiple_of(3));
        let checks = ["odd(cents)", "isCostly"]
            .map(|call| format!(r#"{{"$asked":"{call}","cpuNanos":{check_nanos},"answer":false}}"#));
        format!("{known}\n{}\n{{\"event\":\"pay\",\"user\":{OBJECT},\"cents\":5}}\n", checks.join("\n"))
    };
    let recording = format!(
        "{{\"$recording\":1,\"joinedLate\":false}}\n{{\"event\":\"login\",\"user\":{OBJECT}}}\n{}",
        String::from_iter((0..30).map(payment))
    );
    let profile = Profile::of(&spec.unwrap(), recording.as_bytes(), Time::from_nanos(10_000)).unwrap();
    let [pay] = &profile.events[..] else { panic!("{profile:?}") };
    assert_eq!(
        (profile.unanswered, pay.count, Vec::from_iter(pay.parts.iter().map(|part| part.runs))),
        (0, 30, vec![30, 10, 0, 30])
    );
    (
        [0, 1].map(|part| pay.parts[part].advised),
        [pay.cost, pay.advised_cost].map(|cost| cost.program_nanos / 1000),
    )
}

#[test]
fn each_part_goes_where_it_costs_the_program_least() {
    use Side::{Monitor, System};
    let java = "shop.User user.pay(cents)";
    assert_eq!(advice(java, "!isKnown(user) && isOdd(cents)", 500_000), ([System, Monitor], [5030, 130]));
    assert_eq!(advice(java, "!isKnown(user) && isOdd(cents)", 2_000), ([System, System], [50, 50]));
    assert_eq!(advice(java, "!isKnown(user) && isCostly(cents)", 2_000), ([System, System], [130, 50]));
    assert_eq!(advice(java, "paid % 3 == 0 && isCostly(cents)", 500_000), ([System, Monitor], [300, 100]));
    // Native code waits to hear that there is an instance in any case.
    assert_eq!(
        advice("pay(user, cents)", "paid % 3 == 0 && isOdd(cents)", 2_000),
        ([Monitor, Monitor], [420, 300])
    );
}
