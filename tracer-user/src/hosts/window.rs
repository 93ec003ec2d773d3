//! Looks ahead by the bound on the clocks' skew, to tell which events may be out of order, and which are missed.

use std::collections::{BTreeSet, VecDeque};

use pltrace_monitor::{Closeness, Event, Input, Printable, Spec, Time};
use serde::{Deserialize, Serialize};

use super::merge::{Content, Item, Merge};
use super::roster::{Origin, Peer, Standing};
use crate::target;

/// Takes what leaves the window.
pub trait Outlet {
    /// An event that will come once the bound has passed.
    fn foresee(&mut self, event: &Event);

    /// Returns whether it wants more.
    fn event(&mut self, event: Event, ticket: Option<u64>, merge: &mut Merge) -> bool;

    fn other(&mut self, input: Input);

    fn warning(&mut self, warning: &str);

    fn next_deadline(&self) -> Option<Time>;
}

pub struct Window {
    spec: Spec,
    bound: i64,
    closeness: Closeness,
    components: Vec<String>,
    pub state: State,
}

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// The first so many have been passed on, and are kept for as long as later ones can be close to them.
    items: VecDeque<Item>,
    passed: usize,
    time: Time,
    /// As they stood at that time.
    peers: Vec<Peer>,
    /// Why events are being missed, if they are, and whether that has been said.
    blindness: Option<(String, bool)>,
    /// The hosts that are in the middle of a gap.
    gaps: BTreeSet<u16>,
    /// Before the first event, no gap matters.
    has_begun: bool,
    pub unordered: u64,
}

#[inline(always)]
fn event_of(Item { time, host, content }: &Item, is_unordered: bool) -> Option<Event<'_>> {
    let &Content::Event { id, pid, tid, ref arguments, .. } = content else { return None };
    Some(Event { id, arguments, stamp: Origin { host: *host, pid, tid, is_unordered }.at(*time) })
}

impl Window {
    pub fn new(spec: &Spec, bound: Time, state: State) -> Self {
        let mut closeness = Closeness::new(spec, bound);
        state
            .items
            .iter()
            .for_each(|item| event_of(item, false).iter().for_each(|event| closeness.note(event, item.host)));
        let components = target::components(spec).into_iter().map(String::from).collect();
        Self { spec: spec.clone(), bound: bound.nanos, closeness, components, state }
    }

    /// Returns whether it stopped with more to pass on.
    pub fn release(&mut self, merge: &mut Merge, outlet: &mut impl Outlet) -> bool {
        const AT_ONCE: usize = 1 << 15;
        for _ in 0..AT_ONCE {
            let horizon = self
                .state
                .items
                .get(self.state.passed)
                .map(|first| first.time.nanos.saturating_add(self.bound));
            match (merge.next_time(), horizon) {
                (Some(next), _) if horizon.is_none_or(|horizon| next.nanos <= horizon) => {
                    self.look_ahead(merge, outlet)
                }
                (_, Some(horizon)) if horizon < merge.frontier.nanos => match self.pass_on(merge, outlet) {
                    true => {}
                    false => return false,
                },
                _ => {
                    self.pass_time(Time::from_nanos(merge.frontier.nanos.saturating_sub(self.bound)), outlet);
                    return false;
                }
            }
        }
        self.pass_time(self.state.time, outlet);
        true
    }

    #[inline(always)]
    fn look_ahead(&mut self, merge: &mut Merge, outlet: &mut impl Outlet) {
        let Some(item) = merge.take(&self.spec) else { return };
        if let Some(event) = event_of(&item, false) {
            self.closeness.note(&event, item.host);
            outlet.foresee(&event);
        }
        // What a host has missed may have come before anything that is this near.
        let falls_silent = matches!(&item.content, Content::Peer(peer) if peer.standing == Standing::Silent);
        if self.state.has_begun
            && (falls_silent || matches!(item.content, Content::Gap(_) | Content::GapBegins))
        {
            outlet.other(Input::Gap(self.state.time, Some(0)));
        }
        self.state.items.push_back(item);
    }

    #[inline(always)]
    fn pass_on(&mut self, merge: &mut Merge, outlet: &mut impl Outlet) -> bool {
        let State { items, passed, time, .. } = &mut self.state;
        let earliest = items[*passed].time.nanos.saturating_sub(self.bound);
        while *passed > 0 && items.pop_front_if(|item| item.time.nanos < earliest).is_some() {
            *passed -= 1;
        }
        let (position, before) = (std::mem::replace(passed, *passed + 1), *time);
        let time = items[position].time;
        if let Some(event) = event_of(&items[position], false) {
            let is_unordered = self.closeness.is_close(&event, items[position].host);
            (self.state.has_begun, self.state.unordered) =
                (true, self.state.unordered + u64::from(is_unordered));
            self.admit_blindness(outlet);
            self.state.time = time;
            let item = &self.state.items[position];
            let (Content::Event { ticket, .. }, Some(event)) = (&item.content, event_of(item, is_unordered))
            else {
                return true;
            };
            return outlet.event(event, *ticket, merge);
        }
        let (host, has_begun) = (usize::from(items[position].host), self.state.has_begun);
        match &self.state.items[position].content {
            Content::GapBegins => {
                self.pass_time(time, outlet);
                self.state.gaps.insert(host as u16);
            }
            &Content::Gap(lost) => {
                (has_begun || lost.is_some()).then(|| outlet.other(Input::Gap(before, lost)));
                self.state.gaps.remove(&(host as u16));
            }
            &Content::Death(object) => outlet.other(Input::Death(before, object)),
            Content::Warning(warning) => match merge.peers().nth(host).filter(|_| host != 0) {
                Some(peer) => outlet.warning(&format!("host {}: {}", peer.name, Printable(warning))),
                None => outlet.warning(warning),
            },
            Content::Peer(peer) => {
                let peer = Peer::clone(peer);
                self.pass_time(time, outlet);
                // The last event that was passed on blindly may have started an instance.
                if self.state.blindness.as_ref().is_some_and(|&(_, is_said)| is_said) {
                    self.admit_blindness(outlet);
                }
                self.state.peers.resize(self.state.peers.len().max(host + 1), Peer::default());
                self.state.peers[host] = peer;
                self.review_sight();
            }
            Content::Event { .. } => {}
        }
        true
    }

    fn pass_time(&mut self, time: Time, outlet: &mut impl Outlet) {
        if (self.state.blindness.is_some() || !self.state.gaps.is_empty())
            && outlet.next_deadline().is_some_and(|due| due < time)
        {
            self.admit_blindness(outlet);
        }
        self.state.time = self.state.time.max(time);
        outlet.other(Input::Time(self.state.time));
    }

    #[inline(always)]
    fn admit_blindness(&mut self, outlet: &mut impl Outlet) {
        if let Some((reason, is_said)) = &mut self.state.blindness {
            (!std::mem::replace(is_said, true))
                .then(|| outlet.warning(&format!("violations are only suspect while {reason}")));
            outlet.other(Input::Gap(self.state.time, None));
        } else if !self.state.gaps.is_empty() {
            outlet.other(Input::Gap(self.state.time, Some(0)));
        }
    }

    fn review_sight(&mut self) {
        let with = |standing| self.state.peers.iter().filter(move |peer| peer.standing == standing);
        let silent = with(Standing::Silent).next().map(|peer| match &*peer.name {
            "" => "the hosts' clocks differ too much".into(),
            name => format!("host {name} is silent"),
        });
        let missing =
            self.components.iter().find(|name| !with(Standing::Present).any(|peer| peer.plays(Some(name))));
        let reason = silent.or(missing.map(|name| format!("no host has the component `{name}`")));
        if reason.as_ref() != self.blindness() {
            self.state.blindness = reason.map(|reason| (reason, false));
        }
    }

    pub fn blindness(&self) -> Option<&String> {
        self.state.blindness.as_ref().map(|(reason, _)| reason)
    }
}
