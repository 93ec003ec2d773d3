//! Finds the events whose order matters, but is not known, since they come from hosts whose clocks can differ by as much
//! as their stamps do.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::RandomState;
use pltrace_evaluator::Time;
use smallvec::SmallVec;

use crate::claims::Touch;
use crate::model::{KeyPattern, KeySet};
use crate::{Event, Spec};

/// Give it each event with [`Self::note`], in stamp order. Ask [`Self::is_close`] of one when all those up to the bound after
/// it have been noted, and no later ones.
pub struct Closeness {
    bound: i64,
    /// By event.
    meetings: Vec<Vec<Meeting>>,
    hasher: RandomState,
    /// By the hash of a scope and some of its keys' values. The older half is dropped at each turn.
    visits: [HashMap<u64, SmallVec<[Visit; 2]>, RandomState>; 2],
    last_turn: i64,
}

/// The instances in which an event can clash with others that agree on some keys.
struct Meeting {
    scope: usize,
    keys: KeyPattern,
    /// The number of the event's approach to that scope, and of those that it clashes with.
    approach: u32,
    rivals: Vec<u32>,
}

/// The last time that an approach was made from a host. Each is kept for two hosts, so one of them is always another.
#[derive(Clone, Copy)]
struct Visit {
    approach: u32,
    host: u16,
    nanos: i64,
}

impl Closeness {
    pub fn new(spec: &Spec, bound: Time) -> Self {
        // An approach is an event's touches of one scope by the same keys.
        let mut approaches: Vec<(usize, usize, KeyPattern, Vec<Touch>)> = Vec::new();
        for (event, touches) in
            Touch::all(&spec.model).into_iter().enumerate().filter(|&(event, _)| spec.input(event).is_some())
        {
            for touch in touches {
                let place = (event, touch.resource.scope(), touch.keys);
                match approaches
                    .iter_mut()
                    .rev()
                    .take_while(|known| known.0 == event)
                    .find(|known| (known.0, known.1, known.2) == place)
                {
                    Some((.., known)) => known.push(touch),
                    None => approaches.push((place.0, place.1, place.2, vec![touch])),
                }
            }
        }
        let mut meetings = Vec::from_iter(spec.model.events.iter().map(|_| Vec::new()));
        for (approach, &(event, scope, keys, ref touches)) in (0..).zip(&approaches) {
            let mut by_common_keys = HashMap::<KeySet, Vec<u32>>::new();
            for (rival, (.., other_keys, others)) in (0..).zip(&approaches) {
                if touches.iter().any(|touch| others.iter().any(|other| touch.may_clash(other))) {
                    by_common_keys.entry(keys.named.among(other_keys.named)).or_default().push(rival);
                }
            }
            meetings[event].extend(by_common_keys.into_iter().map(|(common, rivals)| Meeting {
                scope,
                keys: keys.on(common),
                approach,
                rivals,
            }));
        }
        Self {
            bound: bound.nanos,
            meetings,
            hasher: RandomState::default(),
            visits: Default::default(),
            last_turn: i64::MIN,
        }
    }

    pub fn note(&mut self, event: &Event, host: u16) {
        let nanos = event.stamp.time.nanos;
        if nanos.saturating_sub(self.last_turn) > self.bound.saturating_mul(2) {
            self.visits.swap(0, 1);
            self.visits[0].clear();
            self.last_turn = nanos;
        }
        for meeting in &self.meetings[event.id.index()] {
            let visit = Visit { approach: meeting.approach, host, nanos };
            let visits = self.visits[0].entry(meeting.hash(&self.hasher, event)).or_default();
            let mut own = visits.iter_mut().filter(|known| known.approach == visit.approach);
            match (own.next(), own.next()) {
                (Some(same), _) | (_, Some(same)) if same.host == host => *same = visit,
                (Some(first), Some(second)) => {
                    *(if first.nanos < second.nanos { first } else { second }) = visit
                }
                _ => visits.push(visit),
            }
        }
    }

    /// Whether another host has an event within the bound of this one, such that one changes what the other uses.
    pub fn is_close(&self, event: &Event, host: u16) -> bool {
        let earliest = event.stamp.time.nanos.saturating_sub(self.bound);
        self.meetings[event.id.index()].iter().any(|meeting| {
            let hash = meeting.hash(&self.hasher, event);
            let mut visits = self.visits.iter().filter_map(|visits| visits.get(&hash)).flatten();
            visits.any(|visit| {
                visit.host != host && visit.nanos >= earliest && meeting.rivals.contains(&visit.approach)
            })
        })
    }
}

impl Meeting {
    fn hash(&self, hasher: &RandomState, event: &Event) -> u64 {
        let mut hasher = hasher.build_hasher();
        (self.scope, self.keys.named).hash(&mut hasher);
        self.keys
            .named
            .iter()
            .for_each(|key| event.arguments[usize::from(self.keys.arguments[key])].hash(&mut hasher));
        hasher.finish()
    }
}
