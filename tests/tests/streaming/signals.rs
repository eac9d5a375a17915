//! Slices and grants that wait for a signal.

use std::sync::Arc;

use disagg_core::error;
use disagg_core::planner::Area;
use disagg_testkit::oracle::{MARKER, STALE};
use disagg_tests::{Engine, Spec, assert_error, aux, eventually, models, within};
use disagg_transceiver::{Device, ErrorKind, Grant, KvSlice, ProgressWord, Result, SessionState, Signal};

fn start(transport: &str) -> [Engine; 2] {
    let sides =
        [(); 2].map(|()| Engine::alone(&Spec::new(&models::attention(4), "tp1").over(transport), None));
    sides[0].wipe(STALE);
    sides
}

fn layer(layer: u32) -> Area {
    Area { layers: layer..layer + 1, ..Area::ALL }
}

#[test]
fn nothing_is_sent_before_its_signal_fires_and_nothing_else_waits_for_it() {
    for transport in ["local", "tcp"] {
        let [context, generation] = start(transport);
        let word = ProgressWord::new(Device::Host).unwrap();
        let source = context.allocate(1, 30);
        let destination = generation.allocate(1, 30);
        let tx =
            context.transceiver().send(&context.transceiver().params().with_id(1), &source.pages).unwrap();
        tx.send(KvSlice::all().after(word.reaches(1))).unwrap();
        tx.finish(aux(1));
        let rx = generation.transceiver().receive(tx.params(), destination.pages.clone()).unwrap();
        within(tx.ready()).unwrap();
        generation.check(&[]).unwrap();
        // This one overtakes it, and finds no byte but its own.
        generation.fetch(context.offer(2, 30).params(), 30);
        assert_eq!([tx.status().state, rx.status().state], [SessionState::Ready; 2]);

        generation.wipe(MARKER);
        context.compute(&source, &Area::ALL);
        word.bump();
        within(rx).unwrap();
        generation.check(&[destination]).unwrap();
    }
}

#[test]
fn a_grant_is_held_back_until_its_signal_fires() {
    for transport in ["local", "tcp"] {
        let [context, generation] = start(transport);
        let word = ProgressWord::new(Device::Host).unwrap();
        let tx = context.offer(1, 30);
        let destination = generation.allocate(1, 30);
        let grant = Grant::new(destination.pages.clone()).after(word.reaches(1));
        let rx = generation.transceiver().receive(tx.params(), grant).unwrap();
        generation.fetch(context.offer(2, 30).params(), 30);
        assert_eq!([tx.status().state, rx.status().state], [SessionState::Init; 2]);

        generation.wipe(MARKER);
        word.bump();
        within(rx).unwrap();
        generation.check(&[destination]).unwrap();
    }
}

#[test]
fn one_progress_word_serves_a_changing_batch() {
    const CHUNK: u32 = 16;
    let [context, generation] = start("local");
    let word = ProgressWord::new(Device::Host).unwrap();
    // Each joins at its step, and stays for as many as it has chunks.
    let open = [(0, 60), (0, 9), (1, 32), (3, 40)].into_iter().zip(1..).map(|((joins, tokens), id)| {
        let source = context.allocate(id, tokens);
        let destination = generation.allocate(id, tokens);
        let tx =
            context.transceiver().send(&context.transceiver().params().with_id(id), &source.pages).unwrap();
        let rx = generation.transceiver().receive(tx.params(), destination.pages.clone()).unwrap();
        (joins, source, destination, tx, rx)
    });
    let open: Vec<_> = open.collect();
    for step in 0..6_u32 {
        let chunks = open.iter().filter_map(|(joins, source, _, tx, _)| {
            let start = step.checked_sub(*joins)? * CHUNK;
            let end = source.pages.tokens().min(start + CHUNK);
            (start < end).then_some((source, tx, start..end))
        });
        let batch = Vec::from_iter(chunks);
        let before = word.value();
        for (_, tx, tokens) in &batch {
            for index in 0..4 {
                let written = word.reaches(before + u64::from(index) + 1);
                tx.send(KvSlice::layer(index).tokens(tokens.clone()).after(written)).unwrap();
            }
        }
        for index in 0..4 {
            batch.iter().for_each(|(source, _, tokens)| {
                context.compute(source, &Area { tokens: tokens.clone(), ..layer(index) })
            });
            word.bump();
        }
    }
    for (_, source, _, tx, rx) in &open {
        within(tx.finish(aux(source.id))).unwrap();
        assert_eq!(within(rx.received()).unwrap().aux, aux(source.id));
    }
    generation
        .check(&Vec::from_iter(open.iter().map(|(_, _, destination, ..)| destination.clone())))
        .unwrap();
}

#[test]
fn a_layer_arrives_while_the_next_is_still_being_computed() {
    let [context, generation] = start("tcp");
    let word = ProgressWord::new(Device::Host).unwrap();
    let source = context.allocate(1, 30);
    let destination = generation.allocate(1, 30);
    let tx = context.transceiver().send(&context.transceiver().params().with_id(1), &source.pages).unwrap();
    let rx = generation.transceiver().receive(tx.params(), destination.pages.clone()).unwrap();
    (0..4)
        .for_each(|index| tx.send(KvSlice::layer(index).after(word.reaches(u64::from(index) + 1))).unwrap());
    tx.finish(aux(1));
    for index in 0..4 {
        context.compute(&source, &layer(index));
        word.bump();
        // The oracle names the first layer that is wrong.
        eventually(|| match generation.check(std::slice::from_ref(&destination)) {
            Ok(()) if index == 3 => Ok(()),
            Err(wrong)
                if wrong.contains(&format!("layer {} key", index + 1)) && wrong.contains("never arrived") =>
            {
                Ok(())
            }
            other => Err(other),
        });
    }
    within(rx).unwrap();
}

#[test]
fn a_signal_that_fails_or_never_fires_strands_no_page() {
    struct Broken;
    impl Signal for Broken {
        fn fired(&self) -> Result<bool> {
            Err(error!(Device, "the kernel trapped"))
        }
    }
    let [context, generation] = start("local");
    let never = ProgressWord::new(Device::Host).unwrap().reaches(1);
    for (id, slice, kind, words) in [
        (1, KvSlice::all().after(Broken), ErrorKind::Device, "the kernel trapped"),
        (2, KvSlice::all().after(never), ErrorKind::Cancelled, "cancelled"),
    ] {
        let params = context.transceiver().params().with_id(id);
        let tx = context.transceiver().send(&params, &context.allocate(id, 30).pages).unwrap();
        let rx = generation.transceiver().receive(&params, generation.allocate(id, 30).pages).unwrap();
        tx.send(slice).unwrap();
        if kind == ErrorKind::Cancelled {
            within(tx.ready()).unwrap();
            tx.cancel();
        }
        assert_error(&within(rx).unwrap_err(), kind, &[words]);
        context.wait_until_idle();
        generation.wait_until_idle();
    }
    generation.check(&[]).unwrap();
}

struct Panics {
    when_asked: bool,
}

impl Signal for Panics {
    fn fired(&self) -> Result<bool> {
        assert!(!self.when_asked, "a bug in the engine's signal");
        Ok(true)
    }
}

impl Drop for Panics {
    fn drop(&mut self) {
        assert!(self.when_asked, "a bug in the engine's destructor");
    }
}

#[test]
fn a_panic_in_a_signal_or_a_pin_harms_no_other_request() {
    let [context, generation] = start("local");
    let offer = |id, signal: Arc<dyn Signal>| {
        let pages = context.prefill(id, 30).pages.pinned_by(Panics { when_asked: false });
        let tx = context.transceiver().send(&context.transceiver().params().with_id(id), &pages).unwrap();
        tx.send(KvSlice::all().after(signal)).unwrap();
        tx.finish(aux(id));
        tx
    };
    let failed = offer(1, Arc::new(Panics { when_asked: true }));
    assert_error(&within(&failed).unwrap_err(), ErrorKind::Invalid, &["signal panicked"]);
    for id in [2, 3] {
        let tx = offer(id, Arc::new(Panics { when_asked: false }));
        generation.fetch(tx.params(), 30);
        within(tx.released()).unwrap();
    }
    context.wait_until_idle();
}
