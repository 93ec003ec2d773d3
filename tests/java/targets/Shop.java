import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.ref.WeakReference;
import java.util.HashMap;
import java.util.Map;

/** Each line on standard input is a command, such as "pay ann 5". */
public class Shop {
    static final Map<Long, String> BLOCKED = new HashMap<>();
    static volatile boolean isReleased;
    static int checks;

    static final class Customer {
        private final String name;
        private int strikes;
        long paid;

        Customer(String name) { this.name = name; }

        boolean isGreylisted() {
            checks++;
            return name.startsWith("b");
        }

        boolean isCleared() throws InterruptedException {
            while (name.equals("slow") && !isReleased) {
                Thread.sleep(1);
            }
            return true;
        }

        boolean pay(long cents) {
            paid += cents;
            return true;
        }

        synchronized double discount(int years) {
            do {
                years--;
            } while (years > 5);
            return years;
        }

        String greeting() { return "hello"; }

        Integer rank() { return strikes; }

        void leave() { paid = -1; }
    }

    static String kind(int number) { return "int"; }

    static String kind(long number) { return "long"; }

    static String kind(Object thing) { return "object"; }

    static String kind(CharSequence text) { return "text"; }

    static void visit(Customer customer) {}

    static String serve(Customer customer, long cents) {
        try {
            boolean isPaid = customer.pay(cents);
            customer.leave();
            return isPaid + " " + customer.paid + " " + customer.discount(3) + " " + customer.greeting() +
                " " + customer.rank() + " " + checks;
        } catch (RuntimeException refusal) {
            return refusal.toString();
        }
    }

    public static void main(String[] arguments) throws IOException {
        BLOCKED.put(1L, "one");
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
        WeakReference<Customer> visitor = new WeakReference<>(new Customer(""));
        System.out.println("ready");
        for (String line; (line = input.readLine()) != null;) {
            String[] words = (line + " - 0").split(" ");
            Runnable pay = () -> System.out.println(serve(new Customer(words[1]), Long.parseLong(words[2])));
            if (words[0].equals("pay")) {
                pay.run();
            } else if (words[0].equals("start")) {
                new Thread(pay).start();
            } else if (words[0].equals("release")) {
                isReleased = true;
            } else if (words[0].equals("visit")) {
                Customer[] only = {new Customer(words[1])};
                visitor = new WeakReference<>(only[0]);
                visit(only[0]);
                only[0] = null;
                System.out.println("visited");
            } else {
                System.gc();
                System.out.println(visitor.get() == null ? "collected" : "alive");
            }
        }
    }
}
