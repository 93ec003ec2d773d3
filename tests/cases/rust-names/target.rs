//! Rust functions by their source names, whose arguments follow no fixed convention.

use std::hint::black_box;

mod shop {
    pub struct Cart {
        pub items: u16,
        pub cents: i64,
    }

    impl Cart {
        #[inline(never)]
        pub fn add(&mut self, name: &str, cents: i32) {
            println!("add {} {name} {cents}", self.items);
            self.cents += i64::from(cents);
        }
    }

    impl Drop for Cart {
        #[inline(never)]
        fn drop(&mut self) {
            println!("drop {}", std::hint::black_box(self).cents);
        }
    }

    #[inline(never)]
    pub fn weigh<Number: Into<i64>>(grams: Number, is_net: bool) {
        println!("weigh {} {is_net}", grams.into());
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn for_c(value: u8) -> u8 {
    println!("for_c {value} {}", value + 1);
    value + 1
}

fn main() {
    let mut cart = shop::Cart { items: 2, cents: 0 };
    black_box(&mut cart).add(black_box("green tea"), black_box(-250));
    shop::weigh(black_box(-7i8), black_box(true));
    shop::weigh(black_box(70_000u32), black_box(false));
    black_box(black_box(for_c as extern "C" fn(u8) -> u8)(200));
}
