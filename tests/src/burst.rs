//! Hundreds of requests at once on one rank, through the awaitable sessions.

use std::collections::BTreeMap;

use disagg_core::error;
use disagg_core::planner::Area;
use disagg_testkit::oracle::{self, MARKER};
use disagg_transceiver::{Error, ErrorKind, RequestParams, Result, RxSession, Session, TxSession};
use serde::{Deserialize, Serialize};

use crate::{Engine, aux, eventually};

/// Added to a failed request's id, it names the request that takes over its pages.
const SUCCESSOR: u64 = 1 << 40;

/// One step of a burst.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Burst {
    /// Prefills and offers these.
    Offer(Vec<u64>),
    /// Grants pages to these.
    Receive(Vec<RequestParams>),
    /// Cancels those of these that are open here.
    Cancel(Vec<u64>),
    /// Waits until all are released, refilling a failed one's pages the moment that they are. Then checks the whole
    /// cache, and forgets them.
    Settle,
}

/// How the requests of a burst ended on one rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Endings {
    /// How many succeeded.
    pub completed: usize,
    /// Which were cancelled.
    pub cancelled: Vec<u64>,
    /// Which failed otherwise.
    pub failed: BTreeMap<u64, Error>,
}

impl Burst {
    /// The longest prompt.
    pub const MOST_TOKENS: u32 = 24;

    /// The length of a request's prompt.
    pub fn tokens(id: u64) -> u32 {
        1 + (id * 7) as u32 % Self::MOST_TOKENS
    }
}

#[derive(Default)]
pub(crate) struct Sessions {
    sending: BTreeMap<u64, TxSession>,
    receiving: BTreeMap<u64, Receiving>,
}

struct Receiving {
    session: RxSession,
    /// What its pages should come to hold.
    request: oracle::Request,
}

impl Sessions {
    pub fn obey(&mut self, engine: &Engine, step: Burst) -> Result<Endings> {
        let tokens = Burst::tokens;
        match step {
            Burst::Offer(ids) => {
                self.sending.extend(ids.into_iter().map(|id| (id, engine.offer(id, tokens(id)))))
            }
            Burst::Receive(requests) => {
                for params in requests {
                    let id = params.id()?.0;
                    let request = engine.allocate(id, tokens(id));
                    let session = engine.transceiver().receive(&params, request.pages.clone())?;
                    self.receiving.insert(request.id, Receiving { session, request });
                }
            }
            Burst::Cancel(ids) => ids.iter().filter_map(|id| self.session(*id)).for_each(Session::cancel),
            Burst::Settle => return std::mem::take(self).settle(engine),
        }
        Ok(Endings::default())
    }

    fn session(&self, id: u64) -> Option<&Session> {
        self.sending.get(&id).map(|tx| &**tx).or_else(|| self.receiving.get(&id).map(|open| &*open.session))
    }

    fn settle(mut self, engine: &Engine) -> Result<Endings> {
        let mut endings = Endings::default();
        let mut contents = Vec::new();
        eventually(|| {
            for (id, tx) in self.sending.extract_if(.., |_, tx| tx.status().released) {
                endings.note(id, tx.status().error);
            }
            let released = self.receiving.extract_if(.., |_, open| open.session.status().released);
            for (id, Receiving { session: rx, mut request }) in released {
                let status = rx.status();
                match status.received {
                    Some((_, found)) => assert_eq!(found, aux(id)),
                    None => {
                        request.id += SUCCESSOR;
                        engine.compute(&request, &Area::ALL);
                    }
                }
                contents.push(request);
                endings.note(id, status.error);
            }
            let is_over = self.sending.is_empty() && self.receiving.is_empty();
            if is_over { Ok(()) } else { Err(engine.transceiver().snapshot().requests.first().cloned()) }
        });
        if !contents.is_empty() {
            engine.check(&contents).map_err(|wrong| error!(Other, "{wrong}"))?;
        }
        engine.wipe(MARKER);
        Ok(endings)
    }
}

impl Endings {
    fn note(&mut self, id: u64, error: Option<Error>) {
        match error {
            None => self.completed += 1,
            Some(error) if error.kind() == ErrorKind::Cancelled => self.cancelled.push(id),
            Some(error) => _ = self.failed.insert(id, error),
        }
    }
}
