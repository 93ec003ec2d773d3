import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Phaser;
import java.util.concurrent.atomic.LongAdder;

/**
 * For each line "THREADS PAYMENTS PAYING CHECKING" on standard input, that many threads each make that many
 * payments, for one user after another. Two users in three are whitelisted. The last two are the microseconds
 * that a payment and a fraud check take.
 *
 * <p>It answers with the microseconds that users waited for payments, those of the payments themselves, and
 * how many were refused.
 */
public class Shop {
    static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();
    static final int SESSION_PAYMENTS = 10;

    static final LongAdder WORK = new LongAdder();
    static long paymentMicroseconds;

    /** It goes by the processor's time, so the load is the same however fast the machine is just now. */
    static long work(long microseconds) {
        long start = THREADS.getCurrentThreadCpuTime();
        long now = start;
        while (now - start < microseconds * 1000) {
            now = THREADS.getCurrentThreadCpuTime();
        }
        return now - start;
    }

    static boolean isFraudulent(long cents, long microseconds) {
        if (microseconds > 0) {
            work(microseconds);
        }
        return cents % 50 == 49;
    }

    static final class User {
        private final boolean hasGoodRecord;

        User(boolean hasGoodRecord) { this.hasGoodRecord = hasGoodRecord; }

        void logIn(boolean isKnown) {}

        boolean isWhitelisted() { return hasGoodRecord; }

        boolean pay(long cents, long checkMicroseconds) {
            WORK.add(work(paymentMicroseconds));
            return true;
        }

        void logOut() {}
    }

    static String serve(int users, int each, long checkMicroseconds) throws InterruptedException {

        LongAdder waited = new LongAdder();
        LongAdder refused = new LongAdder();
        Phaser opening = new Phaser(users + 1);
        List<Thread> sessions = new ArrayList<>();
        for (int number = 0; number < users; number++) {
            int first = number * each;
            sessions.add(new Thread(() -> {
                opening.arriveAndAwaitAdvance();
                for (int session = first; session < first + each; session += SESSION_PAYMENTS) {
                    User user = new User((session / SESSION_PAYMENTS + first / each) % 3 != 0);
                    user.logIn(user.hasGoodRecord);
                    for (int cents = session; cents < session + SESSION_PAYMENTS; cents++) {
                        long start = System.nanoTime();
                        refused.add(user.pay(cents, checkMicroseconds) ? 0 : 1);
                        waited.add(System.nanoTime() - start);
                    }
                    user.logOut();
                }
            }));
        }
        sessions.forEach(Thread::start);
        WORK.reset();

        opening.arriveAndAwaitAdvance();
        for (Thread session : sessions) {
            session.join();
        }
        return waited.sum() / 1000 + " " + WORK.sum() / 1000 + " " + refused;
    }

    public static void main(String[] arguments) throws IOException, InterruptedException {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        serve(1, SESSION_PAYMENTS, 0);
        System.out.println("ready");
        for (String line; (line = input.readLine()) != null;) {
            String[] words = line.split(" ");
            paymentMicroseconds = Long.parseLong(words[2]);
            System.out.println(
                serve(Integer.parseInt(words[0]), Integer.parseInt(words[1]), Long.parseLong(words[3])));
        }
    }
}
