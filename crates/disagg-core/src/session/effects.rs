//! What all the sessions of a node share: the time, the limits, and the queue of their actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Action, Limits, Note, PeerId, Serial, Time};
use crate::Error;
use crate::wire::{Message, ToReceiver, ToSender, TransferId};

/// A session gets this with each input, and acts only through it.
pub(crate) struct Effects {
    pub now: Time,
    pub limits: Limits,
    pub actions: VecDeque<Action>,
    /// The serials of the transfers that were [dismissed](Self::dismiss), until their receivers' last messages.
    pub dismissed: BTreeMap<PeerId, BTreeSet<Serial>>,
    /// The receivers whose links have broken. They are told nothing more, and above all not that we are quiet.
    pub broken: BTreeSet<PeerId>,
}

impl Effects {
    pub fn new(limits: Limits) -> Self {
        Self {
            now: Time::ZERO,
            limits,
            actions: VecDeque::new(),
            dismissed: BTreeMap::new(),
            broken: BTreeSet::new(),
        }
    }

    /// Tells a receiver that its transfer has failed. A grant of its may be on its way, and must never be
    /// served, whatever becomes of the session: the receiver frees those pages once it hears that we are quiet.
    pub fn dismiss(&mut self, peer: PeerId, transfer: TransferId, reason: Error) {
        self.dismissed.entry(peer).or_default().insert(transfer.serial);
        self.tell_receiver(peer, transfer, ToReceiver::Failed(reason));
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn note(&mut self, note: Note) {
        self.act(Action::Note(note));
    }

    pub fn tell_sender(&mut self, peer: PeerId, transfer: TransferId, message: ToSender) {
        self.act(Action::Send(peer, Message::ToSender(transfer, message)));
    }

    pub fn tell_receiver(&mut self, peer: PeerId, transfer: TransferId, message: ToReceiver) {
        if !self.broken.contains(&peer) {
            self.act(Action::Send(peer, Message::ToReceiver(transfer, message)));
        }
    }
}
