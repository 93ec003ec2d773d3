//! What `pltrace check` is measured against: a checker written by hand for each benchmark property.
//! It trusts its input, keeps no history, and reports nothing but a count.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Result};

use foldhash::{HashMap, HashSet};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let trace = File::open(&arguments[2])?;
    let violations = match &*arguments[1] {
        "files" => files(trace)?,
        "iterators" => iterators(trace)?,
        "accounts" => accounts(trace)?,
        "requests" => requests(trace)?,
        "bids" => bids(trace)?,
        "locks" => locks(trace)?,
        other => panic!("there is no property {other}"),
    };
    println!("violated: {violations} violation in all");
    Ok(())
}

/// Gives `check` each row's name and the rest of it, and counts the rows for which it returns true.
fn count_rows(mut trace: File, mut check: impl FnMut(&[u8], &[u8]) -> bool) -> Result<usize> {
    let (mut buffer, mut kept, mut violations) = (vec![0; 128 << 10], 0, 0);
    loop {
        let filled = kept + trace.read(&mut buffer[kept..])?;
        if filled == kept {
            return Ok(violations);
        }
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &buffer[..filled]) {
            let (name, rest) = split(&buffer[start..end]);
            violations += usize::from(check(name, rest));
            start = end + 1;
        }
        buffer.copy_within(start..filled, 0);
        kept = filled - start;
    }
}

fn split(cells: &[u8]) -> (&[u8], &[u8]) {
    cells
        .iter()
        .position(|&byte| byte == b',')
        .map_or((cells, &[]), |comma| (&cells[..comma], &cells[comma + 1..]))
}

fn number(digits: &[u8]) -> u64 {
    digits.iter().fold(0, |number, digit| 10 * number + u64::from(digit - b'0'))
}

fn files(trace: File) -> Result<usize> {
    let mut open = HashSet::default();
    count_rows(trace, |name, file| {
        match name {
            b"open" => open.insert(number(file)),
            b"close" => open.remove(&number(file)),
            _ => return !open.contains(&number(file)),
        };
        false
    })
}

fn iterators(trace: File) -> Result<usize> {
    let (mut valid, mut stale) = (HashMap::<u64, Vec<u64>>::default(), HashSet::default());
    count_rows(trace, |name, rest| {
        match name {
            b"create" => {
                let (collection, iterator) = split(rest);
                stale.remove(&number(iterator));
                valid.entry(number(collection)).or_default().push(number(iterator));
            }
            b"update" => stale.extend(valid.entry(number(rest)).or_default().drain(..)),
            _ => return stale.contains(&number(rest)),
        }
        false
    })
}

fn accounts(trace: File) -> Result<usize> {
    let mut balances = HashMap::<Box<[u8]>, i64>::default();
    count_rows(trace, |name, rest| {
        let (user, amount) = split(rest);
        match (name, balances.get_mut(user)) {
            (b"login", None) => _ = balances.insert(user.into(), 0),
            (b"logout", Some(_)) => _ = balances.remove(user),
            (b"deposit", Some(balance)) => *balance += number(amount) as i64,
            (b"withdraw", Some(balance)) => {
                *balance -= number(amount) as i64;
                return *balance < 0;
            }
            _ => {}
        }
        false
    })
}

fn requests(trace: File) -> Result<usize> {
    let (mut waiting, mut deadlines, mut late) = (HashSet::default(), VecDeque::new(), 0);
    count_rows(trace, |name, rest| {
        let (id, time) = split(rest);
        let (seconds, micros) = time.split_at(time.len() - 7);
        let now = 1_000_000 * number(seconds) + number(&micros[1..]);
        while let Some((_, id)) =
            deadlines.pop_front_if(|(deadline, id)| *deadline < now || !waiting.contains(id))
        {
            late += usize::from(waiting.contains(&id));
        }
        if name == b"request" {
            waiting.insert(number(id));
            deadlines.push_back((now + 30_000_000, number(id)));
        } else {
            waiting.remove(&number(id));
        }
        false
    })?;
    Ok(late)
}

fn bids(trace: File) -> Result<usize> {
    let mut items = HashMap::<u64, (u64, u64)>::default();
    count_rows(trace, |name, rest| {
        let (item, amount) = split(rest);
        let (item, amount) = (number(item), number(amount));
        match name {
            b"list" => items.entry(item).or_default().0 = amount,
            b"bid" => {
                return items
                    .get_mut(&item)
                    .is_some_and(|(_, best)| amount <= std::mem::replace(best, amount));
            }
            _ => return items.remove(&item).is_some_and(|(least, best)| best < least),
        }
        false
    })
}

fn locks(trace: File) -> Result<usize> {
    let mut held = HashSet::default();
    count_rows(trace, |name, rest| {
        let (thread, lock) = split(rest);
        let pair = (number(thread), number(lock));
        if name == b"acquire" { !held.insert(pair) } else { !held.remove(&pair) }
    })
}
