// C++ functions by their source names: methods, overloads, templates, constructors and classes by value.
#include <cstdio>

#include "target.h"

namespace shop {

struct Receipt {
    long number;
    explicit Receipt(long number) : number(number) {}
    Receipt(const Receipt &other) : number(other.number) { USE(this); }
};

struct Price {
    int cents;
    int doubled() const { return 2 * cents; }
};

class Cart {
    int items = 0;

  public:
    PROBED explicit Cart(int items) : items(items) { std::printf("new %d\n", items); }
    PROBED virtual ~Cart() { std::printf("delete %d\n", items); }
    PROBED void add(int count) { std::printf("add count %d %d\n", items, count); }
    PROBED void add(const char *name, Price price) { std::printf("add named %s %d\n", name, price.cents); }
    PROBED Receipt pay(Receipt last, int tip) {
        std::printf("pay %ld %d\n", last.number, tip);
        return Receipt(last.number + items);
    }
    PROBED void operator+=(const int &count) { std::printf("plus %d\n", count); }
    PROBED void operator()(int count) { std::printf("call %d\n", count); }
    __attribute__((always_inline)) void note(int value) { std::printf("note %d %d\n", items, value); }
};

// With a virtual base, the constructor and the destructor each come in two forms, and one can call the other.
struct Shelf : virtual Price {
    int number;
    // NOLINTNEXTLINE: the analyser misses that this initialises the virtual base.
    PROBED explicit Shelf(int number) : Price{1}, number(number) { std::printf("shelf %d\n", number); }
    PROBED ~Shelf() { std::printf("unshelf %d\n", number); }
};

template <typename Number> PROBED void weigh(Number grams) { std::printf("weigh %ld\n", long{grams}); }

} // namespace shop

namespace {
PROBED void add(int value) { std::printf("free add %d\n", value); }
} // namespace

int main(int count, char **) {
    shop::Cart *volatile cart = new shop::Cart(3);
    cart->add(4);
    cart->add("tea", {250});
    USE(cart->pay(shop::Receipt(70), 5).number);
    *cart += 6;
    (*cart)(7);
    USE(shop::Shelf(9).number);
    shop::Cart *const same = cart;
    same->note(count);
    shop::weigh<short>(-7);
    shop::weigh(1L << 40);
    add(8);
    delete cart;
}
